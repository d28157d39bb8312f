//! Chat templates, in the dialect of Jinja that transformers sets up.

use std::path::Path;
use std::sync::OnceLock;

use minijinja::Environment;
use serde_json::Value as Json;

use super::config::{self, Object};
use super::conversation::Chat;
use super::jinja;
use super::json::{self, template_value};
use super::tools::TemplateSupport;
use crate::api::{Error, Result, invalid, quoted};

/// It has no extension, so nothing is escaped.
const NAME: &str = "chat_template";
pub const TOOL_TEMPLATE_FILE: &str = "additional_chat_templates/tool_use.jinja";

/// A missing or broken template fails only the requests that need it.
pub struct ChatTemplates {
    default: Result<ChatTemplate>,
    /// Some models have another for chats with `tools`.
    tool_use: Option<Result<ChatTemplate>>,
    tool_support: OnceLock<TemplateSupport>,
}

impl ChatTemplates {
    pub fn load(folder: &Path, config: &Object) -> Self {
        let read = |file| config::read_text(&folder.join(file)).transpose();
        let (default, tool_use) = match (read("chat_template.jinja"), read(TOOL_TEMPLATE_FILE)) {
            (Some(default), tool_use) => (default, tool_use),
            (None, tool_use) => (
                source_in(config).map(str::to_owned),
                tool_use.or_else(|| named_in(config, "tool_use")?.as_str().map(|source| Ok(source.into()))),
            ),
        };
        Self::new(default, tool_use, config)
    }

    /// `config` names the special tokens.
    pub fn new(default: Result<String>, tool_use: Option<Result<String>>, config: &Object) -> Self {
        let compile = |source: Result<String>| {
            ChatTemplate::compile(&source?, config).map_err(|error| {
                Error::Unsupported(format!("the model's chat template cannot be read: {error}"))
            })
        };
        Self { default: compile(default), tool_use: tool_use.map(compile), tool_support: OnceLock::new() }
    }

    pub fn render(&self, chat: &Chat) -> Result<String> {
        let mut variables = chat.variables()?;
        let tools = chat.tool_definitions().map(|list| json::parse(list, "list")).transpose()?;
        let has_calls = |message: &Json| message.get("tool_calls").is_some();
        let has_history = || variables["messages"].as_array().is_some_and(|all| all.iter().any(has_calls));
        // Without `tools`, a chat gets exactly what transformers makes of it.
        if tools.is_some() || chat.tools.is_some() && has_history() {
            self.tool_support().adapt(&mut variables, tools)?;
        }
        self.render_variables(variables)
    }

    pub fn tool_support(&self) -> TemplateSupport {
        *self
            .tool_support
            .get_or_init(|| TemplateSupport::probe(|variables| self.render_variables(variables)))
    }

    fn render_variables(&self, variables: Object) -> Result<String> {
        let has_tools = variables.get("tools").is_some_and(|tools| !tools.is_null());
        let template = self.tool_use.as_ref().filter(|_| has_tools).unwrap_or(&self.default);
        template.as_ref().map_err(Clone::clone)?.render(variables)
    }
}

struct ChatTemplate(Environment<'static>);

impl ChatTemplate {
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

    fn render(&self, variables: Object) -> Result<String> {
        let context = template_value(variables.into());
        self.0.get_template(NAME).and_then(|template| template.render(context)).map_err(|error| {
            let cause = error.detail().map_or_else(|| error.kind().to_string(), str::to_owned);
            let line = error.line().map_or(String::new(), |line| format!(" at its line {line}"));
            invalid!("the chat template refused the messages{line}: {}", quoted(&cause))
        })
    }
}

fn named_in<'a>(config: &'a Object, name: &str) -> Option<&'a Json> {
    let named = config.get("chat_template")?.as_array()?;
    named.iter().find(|entry| entry["name"] == name).map(|entry| &entry["template"])
}

fn source_in(config: &Object) -> Result<&str> {
    let source = match config.get("chat_template") {
        Some(Json::Array(_)) => named_in(config, "default")
            .ok_or_else(|| invalid!("none of the model's chat templates is named `default`"))?,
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
    use crate::text::ChatMessage;
    use crate::text::testing::folder;

    fn render_with(files: &[(&str, &str)], template: Json) -> Result<String> {
        let config = json!({"chat_template": template, "bos_token": {"content": "<s>"}});
        let messages = [("system", " Be <brief> "), ("user", "é\"")].map(|(role, content)| ChatMessage {
            role: role.into(),
            content: content.into(),
            ..Default::default()
        });
        let chat = Chat { messages: messages.into(), ..Default::default() };
        ChatTemplates::load(folder(files).path(), config.as_object().unwrap()).render(&chat)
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
