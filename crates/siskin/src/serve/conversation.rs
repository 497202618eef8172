//! A conversation as the app stores it, which `docs/app.md` describes. All that a program does not
//! change of it is kept as it is.

use std::collections::HashMap;

use serde_json::{Value, json};
use siskin_server::Refusal;
use siskin_server::app::Conversations;

use crate::{Completion, Error, ErrorKind, Finish, GenerateOptions, Image, Message, Result, Store};

/// The app can save 4 MiB, and needs room for an answer.
const MAX_BYTES: usize = 3 << 20;
const TITLE_CHARACTERS: usize = 80;
/// The finishes which say that the message before them could not be sent.
const REFUSALS: [&str; 3] = ["too_long", "system_too_long", "refused"];

/// A chat that can be saved in a [`Store`], where the app lists it too.
#[derive(Clone, Debug)]
pub struct Conversation {
    id: String,
    json: Value,
    /// By their files.
    images: HashMap<String, Image>,
}

/// A text file that goes before a message.
#[derive(Clone, Debug)]
pub struct Attachment {
    /// What the model is told it is called.
    pub name: String,
    /// All of it.
    pub text: String,
}

impl Default for Conversation {
    fn default() -> Self {
        let settings = json!({ "system": "", "sampling": {} });
        Self {
            id: new_id(),
            json: json!({ "title": "", "revision": 0, "settings": settings, "messages": [] }),
            images: HashMap::new(),
        }
    }
}

impl Conversation {
    /// The one that was saved last, by the app or by a program.
    pub fn latest(store: &Store) -> Result<Option<Self>> {
        let all = Conversations::open(store.home());
        let Some(id) = all.list(&[])[0]["id"].as_str().map(String::from) else { return Ok(None) };
        let json: Value =
            serde_json::from_str(all.read(&id).map_err(public)?.get()).unwrap_or_default();
        let settings = &json["settings"];
        if !(json["messages"].is_array()
            && settings.is_object()
            && settings["sampling"].is_object())
        {
            let message = format!("the conversation {id} is damaged. Mend it or remove it.");
            return Err(Error::new(ErrorKind::Damaged, message));
        }
        // The model is told of one that is gone.
        let read = |picture: &Value| {
            let file = text(&picture["file"]);
            Some((file.into(), Image(all.read_image(&id, file, text(&picture["name"])).ok()?)))
        };
        let images = list(&json["messages"])
            .iter()
            .flat_map(|it| list(&it["images"]))
            .filter_map(read)
            .collect();
        Ok(Some(Self { id, json, images }))
    }

    /// Empty until it has been saved.
    pub fn title(&self) -> &str {
        text(&self.json["title"])
    }

    /// The model that gave its latest answer.
    pub fn model(&self) -> Option<&str> {
        self.turns().iter().rev().find_map(|turn| turn["model"].as_str())
    }

    /// What a model is shown, with the system message first if there is one.
    pub fn messages(&self) -> Vec<Message> {
        let (turns, system) = (self.turns(), text(&self.json["settings"]["system"]));
        let is_refused =
            |at: usize| turns.get(at + 1).is_some_and(|it| REFUSALS.contains(&text(&it["finish"])));
        let spoken = turns.iter().enumerate().filter(|&(at, turn)| match text(&turn["role"]) {
            "user" => !is_refused(at),
            _ => turn["content"] != "",
        });
        let system = (!system.is_empty()).then(|| Message::new("system", system));
        system.into_iter().chain(spoken.map(|(_, turn)| message(turn, &self.images))).collect()
    }

    /// Fills in the sampling that these options leave open.
    pub fn complete(&self, options: &mut GenerateOptions) {
        let sampling = &self.json["settings"]["sampling"];
        let number = |name: &str| sampling[name].as_f64().map(|it| it as f32);
        let count = |name: &str| sampling[name].as_u64().map(|it| it as usize);
        options.temperature = options.temperature.or(number("temperature"));
        options.top_p = options.top_p.or(number("top_p"));
        options.min_p = options.min_p.or(number("min_p"));
        options.repeat_penalty = options.repeat_penalty.or(number("repeat_penalty"));
        options.top_k = options.top_k.or(count("top_k"));
        options.max_tokens = options.max_tokens.or(count("max_tokens"));
        options.seed = options.seed.or(sampling["seed"].as_u64());
        options.think = options.think.or(self.json["settings"]["think"].as_bool());
    }

    /// Records the system message, which may be empty, and the sampling.
    pub fn set_up(&mut self, system: &str, options: &GenerateOptions) {
        // As an f64, 0.7 would be shown as 0.699999988.
        let number =
            |value: Option<f32>| json!(value.and_then(|it| it.to_string().parse::<f64>().ok()));
        let settings = &mut self.json["settings"];
        (settings["system"], settings["think"]) = (system.into(), options.think.into());
        for (name, value) in [
            ("temperature", number(options.temperature)),
            ("top_p", number(options.top_p)),
            ("min_p", number(options.min_p)),
            ("repeat_penalty", number(options.repeat_penalty)),
            ("top_k", options.top_k.into()),
            ("max_tokens", options.max_tokens.into()),
            ("seed", options.seed.into()),
        ] {
            settings["sampling"][name] = value;
        }
        let drop_nulls =
            |map: &mut Value| map.as_object_mut().map(|it| it.retain(|_, value| !value.is_null()));
        drop_nulls(&mut settings["sampling"]);
        drop_nulls(settings);
    }

    /// The user's message that this text, these files and these images make.
    pub fn question(text: &str, files: &[Attachment], images: &[Image]) -> Message {
        let files = files.iter().map(|it| (&*it.name, &*it.text));
        Message { images: images.into(), ..Message::new("user", with_files(text, files)) }
    }

    /// Adds a message of the user or of the assistant.
    pub fn push(&mut self, Message { role, content, images, .. }: &Message) {
        self.push_turn(role, content, &[], images);
    }

    fn push_turn(&mut self, role: &str, text: &str, files: &[Attachment], images: &[Image]) {
        let mut turn = json!({ "role": role, "content": text });
        if !files.is_empty() {
            turn["files"] =
                files.iter().map(|it| json!({ "name": it.name, "text": it.text })).collect();
        }
        if !images.is_empty() {
            let mut keep = |image: &Image| {
                let file =
                    String::from_iter(image.0.digest()[..16].iter().map(|it| format!("{it:02x}")));
                self.images.insert(file.clone(), image.clone());
                json!({ "name": image.name(), "file": file })
            };
            turn["images"] = images.iter().map(&mut keep).collect();
        }
        self.turns_mut().push(turn);
    }

    /// Adds a question and its answer.
    pub fn push_exchange(
        &mut self,
        text: &str,
        files: &[Attachment],
        images: &[Image],
        model: &str,
        answer: &Completion,
    ) {
        let finish = match answer.finish {
            Finish::MaxTokens => "length",
            Finish::ContextFull => "context",
            Finish::Cancelled => "stopped",
            _ => "end",
        };
        let mut turn = json!({
            "role": "assistant", "content": answer.text, "model": model, "finish": finish,
            "tokens": answer.generated_tokens, "seconds": answer.decode_time.as_secs_f64(),
        });
        if !answer.reasoning.is_empty() {
            turn["reasoning"] = answer.reasoning.clone().into();
        }
        self.push_turn("user", text, files, images);
        self.turns_mut().push(turn);
    }

    /// Saves it, unless it is empty. If it has been changed elsewhere, both versions are kept. If it
    /// has been deleted, it stays so, and this is [`ErrorKind::NotFound`].
    pub fn save(&mut self, store: &Store) -> Result<()> {
        let Some(first) = self.turns().first() else { return Ok(()) };
        if self.json["renamed"] != true {
            let names = ["images", "files"]
                .iter()
                .flat_map(|it| list(&first[it]))
                .map(|file| text(&file["name"]));
            let opening = Some(
                Vec::from_iter(text(&first["content"]).split_whitespace().take(TITLE_CHARACTERS))
                    .join(" "),
            );
            let opening = opening
                .filter(|it| !it.is_empty())
                .unwrap_or_else(|| Vec::from_iter(names).join(", "));
            self.json["title"] = String::from_iter(opening.chars().take(TITLE_CHARACTERS)).into();
        }
        if self.json.to_string().len() > MAX_BYTES {
            return Err(Error::new(
                ErrorKind::InvalidInput,
                "a conversation holds 3 MiB. Begin a new one.",
            ));
        }
        let all = Conversations::open(store.home());
        let saved = all.write(&self.id, self.json.clone()).or_else(|refusal| {
            if refusal.status != 409 {
                return Err(refusal);
            }
            (self.id, self.json["revision"]) = (new_id(), 0.into());
            all.write(&self.id, self.json.clone())
        });
        let mut saved = saved.map_err(public)?;
        self.json["revision"] = saved["revision"].take();
        for (file, image) in
            list(&saved["missing"]).iter().filter_map(|it| self.images.get_key_value(text(it)))
        {
            all.write_image(&self.id, file, &image.0).map_err(public)?;
        }
        Ok(())
    }

    fn turns(&self) -> &[Value] {
        list(&self.json["messages"])
    }

    fn turns_mut(&mut self) -> &mut Vec<Value> {
        self.json["messages"].as_array_mut().expect("it was checked when it was read")
    }
}

/// A text after each of its files, in a fence that the file cannot close. The page's `textOf` does the
/// same. It makes one copy of the text, which may be large.
fn with_files<'a>(text: &str, files: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let fenced = |(name, text): (&str, &str)| {
        let fence = "`".repeat(1 + text.split(|it| it != '`').map(str::len).fold(2, usize::max));
        format!("File: {name}\n{fence}\n{}\n{fence}", text.strip_suffix('\n').unwrap_or(text))
    };
    let files = Vec::from_iter(files.map(fenced));
    let parts = files.iter().map(String::as_str).chain([text]);
    Vec::from_iter(parts.filter(|it| !it.is_empty())).join("\n\n")
}

fn message(turn: &Value, images: &HashMap<String, Image>) -> Message {
    let mut message = Message::new(text(&turn["role"]), "");
    for picture in list(&turn["images"]) {
        match images.get(text(&picture["file"])) {
            Some(image) => message.images.push(image.clone()),
            None => message.content += "[An image is missing here.]\n",
        }
    }
    let files = list(&turn["files"]).iter().map(|it| (text(&it["name"]), text(&it["text"])));
    message.content += &with_files(text(&turn["content"]), files);
    message
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn new_id() -> String {
    format!("{:024x}", fastrand::u128(..) >> 32)
}

fn public(refusal: Refusal) -> Error {
    Error::new(if refusal.status == 410 { ErrorKind::NotFound } else { ErrorKind::Io }, refusal)
}
