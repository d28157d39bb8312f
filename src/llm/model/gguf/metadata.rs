//! Reads an architecture's metadata, and gathers the `config.json` that it stands for.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt::Display;
use std::path::Path;

use serde_json::{Map, Value};

use crate::api::quoted;
use crate::gguf::{FromValue, Header};
use crate::llm::model::config::Config;

const MAX_KEYS_SHOWN: usize = 8;

/// A `key` is GGUF's, less the architecture's name. A `setting` is transformers', with a dot before each nested part.
pub struct Metadata<'a> {
    pub header: &'a Header,
    pub architecture: &'static str,
    read_keys: BTreeSet<String>,
    settings: Value,
    /// The whole key that each setting came from.
    origins: BTreeMap<String, String>,
}

impl<'a> Metadata<'a> {
    pub fn new(header: &'a Header, architecture: &'static str) -> Self {
        Self {
            header,
            architecture,
            read_keys: BTreeSet::new(),
            settings: Value::Null,
            origins: BTreeMap::new(),
        }
    }

    fn whole(&self, key: &str) -> String {
        format!("{}.{key}", self.architecture)
    }

    pub fn error(&self, key: &str, cause: impl Display) -> String {
        format!("`{}`: {cause}", self.whole(key))
    }

    pub fn has_tensor(&self, name: &str) -> bool {
        self.header.tensors.contains_key(name)
    }

    pub fn get<T: FromValue<'a>>(&mut self, key: &str) -> Result<Option<T>, String> {
        self.read_keys.insert(self.whole(key));
        self.header.get(&self.whole(key))
    }

    pub fn set(&mut self, setting: &str, value: impl Into<Value>) {
        *setting.split('.').fold(&mut self.settings, |object, part| &mut object[part]) = value.into();
    }

    /// Sets a value that follows from `key`, which errors will then name.
    pub fn derive(&mut self, key: &str, setting: &str, value: impl Into<Value>) {
        self.origins.insert(setting.to_owned(), self.whole(key));
        self.set(setting, value);
    }

    /// Copies a key that is required if it has no default.
    pub fn copy<T>(&mut self, key: &str, setting: &str, default: Option<T>) -> Result<T, String>
    where
        T: FromValue<'a> + Into<Value> + Copy,
    {
        let value = self.get(key)?.or(default).map_or_else(|| self.header.require(&self.whole(key)), Ok)?;
        self.derive(key, setting, value);
        Ok(value)
    }

    /// Copies a size, which a file may repeat for each layer.
    pub fn copy_size(&mut self, key: &str, setting: &str, default: Option<usize>) -> Result<usize, String> {
        let Ok(Some(sizes)) = self.get::<&[i64]>(key) else { return self.copy(key, setting, default) };
        let common = sizes.first().filter(|first| sizes.iter().all(|size| size == *first));
        let size = common.and_then(|&size| usize::try_from(size).ok());
        let size = size.ok_or_else(|| self.error(key, "expected the same size for every layer"))?;
        self.derive(key, setting, size);
        Ok(size)
    }

    /// Sets `null` if the key is absent.
    pub fn copy_optional<T: FromValue<'a> + Into<Value>>(
        &mut self,
        key: &str,
        setting: &str,
    ) -> Result<(), String> {
        self.get::<T>(key).map(|value| self.derive(key, setting, value))
    }

    /// Sets `null` if the key is absent or 0, which is how llama.cpp turns a feature off.
    pub fn copy_unless_zero<T>(&mut self, key: &str, setting: &str) -> Result<(), String>
    where
        T: FromValue<'a> + Into<Value> + Default + PartialEq,
    {
        self.get::<T>(key)
            .map(|value| self.derive(key, setting, value.filter(|value| *value != T::default())))
    }

    /// Refuses a key that has anything but the one value that we implement. `meaning` says what another would mean.
    pub fn only<T>(&mut self, key: &str, supported: T, meaning: &str) -> Result<(), String>
    where
        T: FromValue<'a> + PartialEq + Display,
    {
        match self.get::<T>(key)? {
            Some(value) if value != supported => {
                Err(self.error(key, format!("{meaning} is not supported; expected {supported}, got {value}")))
            }
            _ => Ok(()),
        }
    }

    /// The first few keys of this architecture that nothing has asked for, quoted.
    pub fn unread_keys(&self) -> Vec<String> {
        let prefix = self.whole("");
        let own = self.header.metadata.keys().filter(|key| key.starts_with(&prefix));
        own.filter(|key| !self.read_keys.contains(*key)).take(MAX_KEYS_SHOWN).map(|key| quoted(key)).collect()
    }

    pub fn into_config(self, path: &Path) -> Config {
        let values = if let Value::Object(values) = self.settings { values } else { Map::new() };
        Config::translated(path, values, self.origins)
    }
}
