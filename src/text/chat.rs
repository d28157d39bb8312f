//! Chat templates, in the dialect of Jinja that transformers sets up.

use std::path::Path;

use minijinja::{Environment, Value};
use serde_json::Value as Json;

use super::config::{self, Object};
use super::jinja;
use crate::api::{Error, Result, invalid, quoted};

/// It has no extension, so nothing is escaped.
const NAME: &str = "chat_template";

#[derive(Debug, Clone, PartialEq, Eq)]
pub struct ChatMessage {
    pub role: String,
    pub content: String,
}

pub struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
    pub fn load(folder: &Path, config: &Object) -> Result<Self> {
        let source = match config::read_text(&folder.join("chat_template.jinja"))? {
            Some(source) => source,
            None => source_in(config)?.to_owned(),
        };
        Self::compile(&source, config)
            .map_err(|error| Error::Unsupported(format!("the model's chat template cannot be read: {error}")))
    }

    fn compile(source: &str, config: &Object) -> Result<Self, minijinja::Error> {
        let mut jinja = jinja::compile(NAME, source)?;
        jinja.add_global("add_generation_prompt", true);
        // Templates test these with `is none`, which an undefined name fails.
        jinja.add_global("tools", ());
        jinja.add_global("documents", ());
        for (name, content) in config::named_tokens(config) {
            jinja.add_global(name.to_owned(), content);
        }
        Ok(Self(jinja))
    }

    pub fn render(&self, messages: &[ChatMessage]) -> Result<String> {
        if messages.is_empty() {
            return Err(invalid!("`messages`: expected at least 1, got 0"));
        }
        let messages: Value = messages
            .iter()
            .map(|message| Value::from_pairs([("role", &message.role), ("content", &message.content)]))
            .collect();
        let context = Value::from_pairs([("messages", messages)]);
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            let line = error.line().map_or(String::new(), |line| format!(" at its line {line}"));
            invalid!("the chat template refused the messages{line}: {}", quoted(&cause))
        })
    }
}

fn source_in(config: &Object) -> Result<&str> {
    let source = match config.get("chat_template") {
        Some(Json::Array(named)) => {
            let default = named.iter().find(|entry| entry["name"] == "default");
            &default.ok_or_else(|| invalid!("none of the model's chat templates is named `default`"))?["template"]
        }
        other => other.unwrap_or(&Json::Null),
    };
    source.as_str().ok_or_else(|| {
        invalid!(
            "the model has no chat template: send a plain prompt, or add a chat_template.jinja to its folder"
        )
    })
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;
    use crate::text::testing::folder;

    fn render_with(files: &[(&str, &str)], template: Json) -> Result<String> {
        let config = json!({"chat_template": template, "bos_token": {"content": "<s>"}});
        let messages = [("system", " Be <brief> "), ("user", "é\"")]
            .map(|(role, content)| ChatMessage { role: role.into(), content: content.into() });
        ChatTemplate::load(folder(files).path(), config.as_object().unwrap())?.render(&messages)
    }

    fn render(template: &str) -> Result<String> {
        render_with(&[], template.into())
    }

    #[test]
    fn blocks_are_trimmed_and_python_methods_work() {
        let template = "{{ bos_token }}\r\n{% for m in messages %}\n  {% generation %}\n\
                        {{ m.role.upper() }}:{{ m['content'].strip() }}\n  {% endgeneration %}\n{% endfor %}\n\
                        {% if add_generation_prompt and tools is none %}>{% endif %}\n";
        assert_eq!(render(template).unwrap(), "<s>\nSYSTEM:Be <brief>\nUSER:é\"\n>");
    }

    #[test]
    fn file_goes_before_the_config_and_default_before_other_names() {
        let named =
            json!([{"name": "tool_use", "template": "tools"}, {"name": "default", "template": "plain"}]);
        assert_eq!(render_with(&[], named.clone()).unwrap(), "plain");
        assert_eq!(render_with(&[("chat_template.jinja", "file")], named).unwrap(), "file");
    }

    #[test]
    fn failures_give_their_cause() {
        for (result, cause) in [
            (render_with(&[], Json::Null), "has no chat template"),
            (render_with(&[], json!([{"name": "rag", "template": ""}])), "`default`"),
            (render("{% if %}"), "cannot be read"),
            (render("{{ raise_exception('Roles must alternate') }}"), "Roles must alternate"),
        ] {
            assert!(result.as_ref().is_err_and(|error| error.to_string().contains(cause)), "{result:?}");
        }
    }

    #[test]
    fn tojson_writes_what_python_does() {
        for (expression, expected) in [
            ("messages[1] | tojson", r#"{"role": "user", "content": "é\""}"#),
            ("'<é🦀' | tojson(ensure_ascii=true)", r#""<\u00e9\ud83e\udd80""#),
            (
                "{'b': [1, none], 'a': 2} | tojson(sort_keys=true, separators=[',', ':'])",
                r#"{"a":2,"b":[1,null]}"#,
            ),
            ("{'a': [1.0], 'b': []} | tojson(indent=1)", "{\n \"a\": [\n  1.0\n ],\n \"b\": []\n}"),
        ] {
            assert_eq!(render(&format!("{{{{ {expression} }}}}")).unwrap(), expected);
        }
    }

    #[test]
    fn strftime_now_formats_the_date() {
        let date = render("{{ strftime_now('%d %b %Y') }}").unwrap();
        assert_eq!(date.split(' ').map(str::len).collect::<Vec<_>>(), [2, 3, 4]);
    }
}
