//! Typed reads of `config.json`, whose errors name the file and the key.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::path::{Path, PathBuf};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::ModelError;

/// Above any real model's sizes, and small enough that a product of two cannot overflow.
pub const MAX_SIZE: usize = 1 << 28;
pub const MAX_LAYERS: usize = 1 << 12;

/// A JSON object in which `null` means the same as an absent key, except to [`Config::is_null`].
pub struct Config {
    path: PathBuf,
    /// The keys that lead to this object, each followed by a dot.
    prefix: String,
    values: Map<String, Value>,
    /// What the file calls each key, prefix and all, if it is no `config.json`.
    origins: BTreeMap<String, String>,
}

impl Config {
    pub fn read(path: &Path) -> Result<Self, ModelError> {
        let text = std::fs::read(path).map_err(|error| ModelError::file(path, error))?;
        let values = serde_json::from_slice(&text)
            .map_err(|error| ModelError::file(path, format!("expected a JSON object: {error}")))?;
        Ok(Self::translated(path, values, BTreeMap::new()))
    }

    /// For a file in another format. Errors name each key by its entry in `origins`.
    pub fn translated(path: &Path, values: Map<String, Value>, origins: BTreeMap<String, String>) -> Self {
        Self { path: path.to_owned(), prefix: String::new(), values, origins }
    }

    /// With the entries of the object `defaults` for the keys that it lacks. A key set to `null` stays so.
    pub fn with_defaults(&self, defaults: Value) -> Self {
        let Value::Object(mut values) = defaults else { panic!("defaults are an object") };
        values.extend(self.values.clone());
        Self { path: self.path.clone(), prefix: self.prefix.clone(), values, origins: self.origins.clone() }
    }

    pub fn error(&self, key: &str, cause: impl Display) -> ModelError {
        let mut message = format!("`{}{key}`: {cause}", self.prefix);
        for (key, origin) in &self.origins {
            message = message.replace(&format!("`{key}`"), &format!("`{origin}`"));
        }
        ModelError::file(&self.path, message)
    }

    pub fn unsupported(&self, key: &str, value: impl Display, supported: impl Display) -> ModelError {
        self.error(key, format!("{value} is not supported; expected {supported}"))
    }

    pub fn keys(&self) -> impl Iterator<Item = &str> {
        self.values.iter().filter(|(_, value)| !value.is_null()).map(|(key, _)| key.as_str())
    }

    pub fn is_null(&self, key: &str) -> bool {
        self.values.get(key).is_some_and(Value::is_null)
    }

    pub fn get<T: DeserializeOwned>(&self, key: &str) -> Result<Option<T>, ModelError> {
        let value = self.values.get(key).unwrap_or(&Value::Null);
        serde::Deserialize::deserialize(value).map_err(|error| self.error(key, error))
    }

    pub fn require<T>(&self, key: &str, value: Option<T>) -> Result<T, ModelError> {
        value.ok_or_else(|| self.error(key, "missing"))
    }

    /// A nested object, unless it is empty.
    pub fn section(&self, key: &str) -> Result<Option<Self>, ModelError> {
        let values = self.get::<Map<_, _>>(key)?.filter(|values| !values.is_empty());
        Ok(values.map(|values| Self {
            path: self.path.clone(),
            prefix: format!("{}{key}.", self.prefix),
            values,
            origins: self.origins.clone(),
        }))
    }

    pub fn flag(&self, key: &str, default: bool) -> Result<bool, ModelError> {
        Ok(self.get(key)?.unwrap_or(default))
    }

    /// A positive integer, which is required if it has no default.
    pub fn size(&self, key: &str, default: Option<usize>) -> Result<usize, ModelError> {
        self.size_up_to(key, default, MAX_SIZE)
    }

    pub fn layers(&self, key: &str) -> Result<usize, ModelError> {
        self.size_up_to(key, None, MAX_LAYERS)
    }

    fn size_up_to(&self, key: &str, default: Option<usize>, most: usize) -> Result<usize, ModelError> {
        let size = self.require(key, self.get(key)?.or(default))?;
        if !(1..=most).contains(&size) {
            return Err(self.error(key, format!("expected 1 to {most}, got {size}")));
        }
        Ok(size)
    }

    /// A positive number, which is required if it has no default.
    pub fn number(&self, key: &str, default: Option<f32>) -> Result<f32, ModelError> {
        let number = self.require(key, self.get(key)?.or(default))?;
        if !(number > 0.0 && number.is_finite()) {
            return Err(self.error(key, format!("expected a positive number, got {number}")));
        }
        Ok(number)
    }

    /// Refuses an option that is set to anything but the one value that we implement.
    pub fn only<T: DeserializeOwned + PartialEq + Display>(
        &self,
        key: &str,
        supported: T,
    ) -> Result<(), ModelError> {
        match self.get::<T>(key)? {
            Some(value) if value != supported => Err(self.unsupported(key, value, supported)),
            _ => Ok(()),
        }
    }
}
