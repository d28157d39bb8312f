//! The protocol's paths.

use axum::http::Method;

use crate::api::Delivery;

pub enum Route {
    Live,
    Ready,
    Server,
    /// KServe's list of names.
    Models,
    Index,
    Change(String, Change),
    Model {
        name: String,
        version: String,
        action: ModelAction,
    },
}

pub enum Change {
    Load,
    Unload,
}

#[derive(Clone, Copy)]
pub enum ModelAction {
    Metadata,
    Ready,
    Config,
    Statistics,
    Infer(Delivery),
}

impl Route {
    /// From the segments after `v2`. A model's name may hold slashes, which Triton's client does not escape.
    pub fn of(path: &[&str]) -> Option<Self> {
        Some(match path {
            [] => Self::Server,
            ["health", "live"] => Self::Live,
            ["health", "ready"] => Self::Ready,
            ["models"] => Self::Models,
            ["models", "stats"] => Self::model(&[], ModelAction::Statistics),
            ["models", model @ .., last] => match *last {
                _ if model.is_empty() => Self::model(&path[1..], ModelAction::Metadata),
                "ready" => Self::model(model, ModelAction::Ready),
                "config" => Self::model(model, ModelAction::Config),
                "stats" => Self::model(model, ModelAction::Statistics),
                "infer" => Self::model(model, ModelAction::Infer(Delivery::Unary)),
                "infer_stream" => Self::model(model, ModelAction::Infer(Delivery::Stream)),
                _ => Self::model(&path[1..], ModelAction::Metadata),
            },
            ["repository", "index"] => Self::Index,
            ["repository", "models", name @ .., "load"] => Self::Change(name.join("/"), Change::Load),
            ["repository", "models", name @ .., "unload"] => Self::Change(name.join("/"), Change::Unload),
            _ => return None,
        })
    }

    fn model(path: &[&str], action: ModelAction) -> Self {
        let (name, version) = match path {
            [name @ .., "versions", version] if !name.is_empty() => (name, *version),
            name => (name, ""),
        };
        Self::Model { name: name.join("/"), version: version.to_owned(), action }
    }

    pub fn method(&self) -> Method {
        if self.runs_model() || matches!(self, Self::Index | Self::Change(..)) {
            Method::POST
        } else {
            Method::GET
        }
    }

    /// Any path under `models` reads as a name, but one that was posted to is more likely a route that isn't here.
    pub fn is_guess(&self) -> bool {
        matches!(self, Self::Model { name, action: ModelAction::Metadata, .. } if name.contains('/'))
    }

    pub fn is_probe(&self) -> bool {
        matches!(self, Self::Live | Self::Ready)
    }

    pub fn runs_model(&self) -> bool {
        matches!(self, Self::Model { action: ModelAction::Infer(_), .. })
    }
}
