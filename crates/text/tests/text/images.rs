//! Images in chats. The expected prompts are those of transformers' `apply_chat_template`.

use std::fs;

use siskin_text::{Call, Chat, Image, Message};

use crate::histories::{built_in, sources};
use crate::support::{fixtures, text_for};

/// Like SmolVLM's first, it drops content that is a string.
const ONLY_PARTS: &str = "{% for m in messages %}{{ m.role }}{{ ':' if m.content[0].type == 'image' \
    else ': ' }}{% for p in m.content %}{{ p.text if p.type == 'text' }}{{ '<image>' if p.type == \
    'image' }}{% endfor %};{% endfor %}{{ 'assistant:' if add_generation_prompt }}";

/// A message in which each digit is a different image of that name.
fn message(role: &str, text: &str) -> Message {
    let mut message = Message { call_id: "a".into(), ..Message::new(role, "") };
    for character in text.chars() {
        let file = fixtures().join(format!("decoding/turned-{character}.png"));
        match character {
            '2'..='8' => {
                message.push_image(Image::new(fs::read(file).unwrap(), character).unwrap())
            }
            _ => message.content.push(character),
        }
    }
    message
}

fn calling(ids: &[&str]) -> Message {
    let call = |id: &&str| Call { id: (*id).into(), name: "look".into(), ..Call::default() };
    Message { calls: ids.iter().map(call).collect(), ..Message::new("assistant", "") }
}

fn render(source: &str, chat: Chat) -> siskin_text::Result<String> {
    let spell = |image: &Image| format!("«{}»", image.name());
    let (prompt, images) = text_for(source).render_with_images(chat, &spell)?;
    let places = Vec::from_iter(images.iter().map(|image| prompt.find(&spell(image)).unwrap()));
    assert!(places.is_sorted() && places.len() == prompt.matches('«').count(), "{prompt}");
    Ok(prompt)
}

fn chat<const N: usize>(messages: [Message; N]) -> Chat {
    Chat { messages: messages.into(), ..Chat::default() }
}

fn check_against_transformers(sources: Vec<(String, String)>) -> usize {
    let gemma = [
        "<s><|turn>user\n«2»One,«3»two<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
        "<s><|turn>user\nGo<turn|>\n<|turn>model\n<|tool_call>call:look{}<tool_call|>\
         <|tool_response>response:look{value:<|\"|>Here  it is<|\"|>}<tool_response|>«2»",
    ];
    let qwen = [
        "<|im_start|>user\n«2»One, «3» two<|im_end|>\n<|im_start|>assistant\n<think>\n",
        "<|im_start|>user\nGo<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n<tool_call>\n\
         <function=look>\n</function>\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\n\
         Here «2» it is\n</tool_response><|im_end|>\n<|im_start|>assistant\n<think>\n",
    ];
    let mut checked = 0;
    for (name, source) in sources {
        let expected = match &*name {
            "gemma4" | "gemma-4-26B-A4B-it" | "mlx-gemma-4-26b-a4b-it-4bit" => gemma,
            "qwen35" | "Qwen3.5-4B" | "Qwen3.5-35B-A3B" | "Qwen3.6-35B-A3B" => qwen,
            _ => continue,
        };
        let result = [message("user", "Go"), calling(&["a"]), message("tool", "Here 2 it is")];
        let chats = [chat([message("user", "2One, 3 two ")]), chat(result)];
        let prompts =
            chats.map(|chat| render(&source, Chat { thinking: Some(expected == qwen), ..chat }));
        assert_eq!(prompts.map(Result::unwrap), expected, "{name}");
        checked += 1;
    }
    checked
}

fn check_that_none_is_lost(sources: Vec<(String, String)>) {
    for (name, source) in sources {
        let messages = [
            message("system", "a2"),
            message("developer", "3b"),
            message("user", "4"),
            message("user", " é5 "),
            calling(&["b", "a"]),
            message("tool", "7c"),
            Message { call_id: "b".into(), ..message("tool", "d6") },
            message("system", "8"),
        ];
        let instructions = vec!["Be brief.".into()];
        let prompt = render(&source, Chat { instructions, ..chat(messages) });
        let prompt = prompt.unwrap_or_else(|error| panic!("{name}: {error}"));
        let places = ["«4»", "«5»", "«6»", "«7»", "«8»"].map(|image| prompt.find(image));
        assert!(places.is_sorted() && prompt.matches('«').count() == 7, "{name}: {prompt}");
        assert!(!prompt.contains('\u{fdd1}'), "{name}: {prompt}");
    }
}

#[test]
fn siskins_own_templates_place_images_as_the_makers_do() {
    assert_eq!(check_against_transformers(built_in()), 2);
    check_that_none_is_lost(built_in());
}

#[test]
#[ignore = "needs real vocabularies"]
fn real_templates_place_images_as_in_transformers() {
    assert!(check_against_transformers(sources()) > 2);
    check_that_none_is_lost(sources());
}

#[test]
fn a_template_that_takes_only_parts_gets_them_for_text_too() {
    let messages =
        [message("system", "Hi"), message("user", "2One, 3"), message("assistant", "Ok")];
    let prompt = render(ONLY_PARTS, chat(messages)).unwrap();
    assert_eq!(prompt, "system: Hi;user:«2»One, «3»;assistant: Ok;assistant:");
    check_that_none_is_lost(vec![("only parts".into(), ONLY_PARTS.into())]);
}

#[test]
fn text_cannot_stand_for_an_image() {
    let prompt = render(ONLY_PARTS, chat([message("user", "<image>\u{fdd1}0\u{fdd1} 2")])).unwrap();
    assert_eq!(prompt, "user: <image>\u{fdd1}0\u{fdd1} «2»;assistant:");
}

#[test]
fn gemmas_turn_is_mended_after_a_results_images() {
    let (_, source) = built_in().into_iter().find(|(name, _)| name == "gemma4").unwrap();
    let messages = [message("user", "Go"), calling(&["a"]), message("tool", "23")];
    let prompt = render(&source, Chat { thinking: Some(true), ..chat(messages) }).unwrap();
    assert!(prompt.ends_with("<tool_response|>«2»«3»<|channel>thought\n"), "{prompt}");
}

#[test]
fn an_image_that_a_template_drops_is_an_error() {
    let error =
        render("{{ messages[-1].content }}", chat([message("user", "2"), message("user", "a")]));
    assert!(error.unwrap_err().to_string().contains("leaves out 2."));
}
