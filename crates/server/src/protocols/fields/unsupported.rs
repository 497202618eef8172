//! The fields that would change an answer, and that Siskin cannot honour. They are those of OpenAI's
//! and Anthropic's packages, and the extensions of llama.cpp and vLLM.

use serde_json::Value;

use crate::protocols::Endpoint;
use crate::refusal::{Refusal, Result};

/// A field's path, and a JSON list of the values with which it asks for nothing.
type Field = (&'static str, &'static str);

const SAMPLERS: &str = r#"[[], ["penalties", "dry", "top_n_sigma", "top_k", "typ_p", "top_p", "min_p", "xtc", "temperature"]]"#;

/// What editors send. The last of them, a heuristic for when to end, is not applied.
const INFILL_SAMPLERS: &str = r#"[[], ["top_k", "top_p", "infill"], ["top_k", "infill"]]"#;
const OTHER_SAMPLERS: &str = "Use `temperature`, `top_k`, `top_p` or `min_p`.";

/// Fields that have one remedy.
type Group = (&'static [Field], &'static str);

/// But on Ollama's routes.
const EVERYWHERE: &[Group] = &[
    (&[("best_of", "[1]"), ("use_beam_search", "[false]")], "Ask for `n` answers, and choose."),
    (&[("prompt_logprobs", "[]")], "Send `echo` and `logprobs` to /v1/completions."),
    (&[("modalities", r#"[["text"]]"#), ("audio", "[]")], "Siskin writes only text."),
    (&[("prompt_embeds", "[]")], "Send the prompt as text or token ids."),
    (&[("web_search_options", "[]")], "Give the model a function that searches."),
    (&[("functions", "[[]]")], "Use `tools`."),
    (&[("function_call", r#"["none"]"#)], "Use `tool_choice`."),
    (
        &[("mcp_servers", "[[]]"), ("container", "[]")],
        "Siskin runs no tools. Give them in `tools`.",
    ),
    (&[("documents", "[[]]")], "Put them in a message, or in `chat_template_kwargs`."),
    (&[("moderation", "[]")], "Siskin has no model for that."),
    (&[("background", "[false]")], "Use `siskin batch`."),
    (
        &[("conversation", "[]"), ("thread", "[]")],
        "Send the whole conversation, or `previous_response_id` to /v1/responses.",
    ),
    (&[("compaction", "[]")], "Ask the model for a summary in a message."),
    (
        &[("truncate_prompt_tokens", "[]")],
        "Send `truncation: \"auto\"`, which drops whole messages.",
    ),
    (&[("chat_template", "[]")], "Start Siskin with --chat-template."),
    (&[("lora", "[[]]")], "Merge the adapter into the model."),
    (
        &[
            ("mirostat", "[0]"),
            ("typical_p", "[1]"),
            ("dynatemp_range", "[0]"),
            ("xtc_probability", "[0]"),
            ("top_n_sigma", "[-1, 0]"),
            ("adaptive_target", "[-1]"),
            ("min_keep", "[0, 1]"),
            ("logits_processors", "[[]]"),
        ],
        OTHER_SAMPLERS,
    ),
    (&[("dry_multiplier", "[0]"), ("repetition_detection", "[]")], "Use `repeat_penalty`."),
    (&[("bad_words", "[[]]"), ("allowed_token_ids", "[]")], "Use `logit_bias` or `grammar`."),
    (&[("output_config.task_budget", "[]")], "Use `max_tokens`."),
    (
        &[
            ("grammar_lazy", "[false]"),
            ("grammar_triggers", "[[]]"),
            ("structural_tag", "[]"),
            ("structured_outputs.structural_tag", "[]"),
        ],
        "Use `strict` tools.",
    ),
    (
        &[
            ("guided_whitespace_pattern", "[]"),
            ("structured_outputs.whitespace_pattern", "[]"),
            ("structured_outputs.disable_additional_properties", "[false]"),
        ],
        "Say that in the schema, or use `grammar`.",
    ),
    (
        &[
            ("reasoning.mode", r#"["standard"]"#),
            ("reasoning.experimental", "[{}]"),
            ("reasoning_budget_message", r#"[""]"#),
        ],
        "Use the reasoning's effort or budget.",
    ),
    (
        &[
            ("reasoning_format", r#"["auto", "deepseek"]"#),
            ("parse_tool_calls", "[true]"),
            ("skip_special_tokens", "[true]"),
        ],
        "Reasoning and calls come in fields of their own, and control tokens not at all.",
    ),
    (&[("include_stop_str_in_output", "[false]")], "Append the stop string yourself."),
    (
        &[("return_token_ids", "[false]"), ("return_tokens_as_token_ids", "[false]")],
        "/tokenize gives the ids of a text.",
    ),
    (&[("post_sampling_probs", "[false]")], "Log-probabilities are the model's own."),
];

const SPECIAL_TOKENS: &str = "Send the prompt's token ids to /v1/completions.";

const CHATS: Group = (&[("add_special_tokens", "[false]")], SPECIAL_TOKENS);
const PLAIN_TEXT: Group = (&[("add_special_tokens", "[true]")], SPECIAL_TOKENS);
const TOOLS: Group =
    (&[("tool_choice", r#"["none"]"#), ("tools", "[[]]")], "Use /v1/chat/completions.");
const CHOICES: Group = (&[("n", "[1]"), ("n_cmpl", "[1]")], "Send a request for each answer.");
const COMPLETING: Group = (&[("echo", "[false]"), ("suffix", r#"[""]"#)], "Use /v1/completions.");
const STORED: Group = (&[("previous_response_id", "[]")], "Use /v1/responses.");
const ORDER: Group = (&[("samplers", SAMPLERS)], OTHER_SAMPLERS);

fn groups(endpoint: Endpoint) -> impl Iterator<Item = &'static Group> {
    let own: &[Group] = match endpoint {
        Endpoint::Chat => &[CHATS, COMPLETING, STORED, ORDER],
        Endpoint::Messages | Endpoint::App => &[CHATS, CHOICES, COMPLETING, STORED, ORDER],
        Endpoint::Completions => &[PLAIN_TEXT, TOOLS, STORED, ORDER],
        Endpoint::Infill => &[
            PLAIN_TEXT,
            TOOLS,
            COMPLETING,
            STORED,
            (&[("samplers", INFILL_SAMPLERS)], OTHER_SAMPLERS),
        ],
        Endpoint::Responses => &[
            CHOICES,
            COMPLETING,
            ORDER,
            (&[("prompt", "[]")], "Send its text in `instructions` or `input`."),
            (
                &[("context_management", "[[]]")],
                "Send `truncation: \"auto\"`, which drops old messages.",
            ),
        ],
        Endpoint::OllamaChat | Endpoint::OllamaGenerate => &[
            CHOICES,
            (&[("options.mirostat", "[0]"), ("options.typical_p", "[1]")], OTHER_SAMPLERS),
            (&[("template", r#"[""]"#)], "Send `raw`, or start Siskin with --chat-template."),
            (&[("_debug_render_only", "[false]")], "Use /apply-template."),
        ],
    };
    if endpoint.is_ollamas() { &[] } else { EVERYWHERE }.iter().chain(own)
}

pub fn refuse_unsupported(body: &Value, endpoint: Endpoint) -> Result<()> {
    for (fields, remedy) in groups(endpoint) {
        for (path, harmless) in *fields {
            let value = path.split('.').fold(body, |object, key| &object[key]);
            if !value.is_null() && !is_among(value, harmless) {
                return Err(Refusal::invalid(path, format_args!("is not supported. {remedy}")));
            }
        }
    }
    Ok(())
}

fn is_among(value: &Value, list: &str) -> bool {
    let list: Vec<Value> = serde_json::from_str(list).expect("the table has JSON lists");
    list.iter().any(|it| it == value || it.is_number() && it.as_f64() == value.as_f64())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_field_is_refused_by_name_unless_it_asks_for_nothing() {
        for endpoint in Endpoint::ALL {
            for (path, harmless) in groups(endpoint).flat_map(|group| group.0) {
                let check = |value: Value| {
                    let body =
                        path.rsplit('.').fold(value, |it, key| serde_json::json!({ key: it }));
                    refuse_unsupported(&body, endpoint).err().and_then(|refusal| refusal.field)
                };
                assert_eq!(check(7.into()).as_deref(), Some(*path));
                for value in serde_json::from_str::<Vec<Value>>(harmless).unwrap() {
                    assert_eq!(check(value.as_f64().map_or(value, Value::from)), None);
                }
            }
        }
    }
}
