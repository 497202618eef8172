//! The chat in a terminal.

mod variables;

use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use console::style;
use rustyline::error::ReadlineError;
use rustyline::{Behavior, Cmd, Config, DefaultEditor, KeyCode, KeyEvent, Modifiers};
use siskin::{
    Attachment, Completion, Conversation, ErrorKind, Finish, Image, Message, Prompt, Store,
};

use crate::answer::{Answerer, dim_note};
use crate::arguments::LoadFlags;
use crate::engine::Engine;
use crate::reports::mebibytes;
use crate::{Result, input, message_of, models, note, vision};

const HELP: &str = "\
/system TEXT      Set the system message. Alone it shows it, and /system off removes it
/set NAME VALUE   Set the temperature or the like. Alone it shows them all
/model NAME       Go on with another model. Alone it shows this one
/attach FILE      Put a text file before the next message. /attach off drops those
/image FILE       Show an image with the next message. /image off drops those
/clear            Begin a new conversation
/stats            Show the context, the memory and the last answer's speed
/help             Show this
/bye              Leave, as Ctrl-D does

Chats are saved with the app's, and `siskin run --continue` goes on with the latest.
Enter sends, and Ctrl-J begins a new line. A paste keeps its lines.
Up recalls earlier messages, and Ctrl-R searches them. One that begins with a space is not kept.
Ctrl-C stops an answer.";
const HISTORY_LINES: usize = 1000;
/// How often a chat that waits for its user looks whether other programs need its memory.
const MEMORY_CHECK: Duration = Duration::from_millis(200);

/// Set by Ctrl-C. While a line is being edited, that is only a key.
static INTERRUPTED: AtomicBool = AtomicBool::new(false);

pub struct Chat {
    answerer: Answerer,
    flags: LoadFlags,
    path: PathBuf,
    /// What the model sees, with the system message first if there is one.
    messages: Vec<Message>,
    /// What is saved. It forgets nothing, and has no message that began with a space.
    saved: Conversation,
    /// For the next message.
    files: Vec<Attachment>,
    images: Vec<Image>,
    last: Option<Completion>,
    /// A chat does without one that cannot be written.
    store: Option<Store>,
}

fn editor() -> Result<DefaultEditor> {
    let config = Config::builder()
        // The answers may be going to a file, and the prompt must not.
        .behavior(Behavior::PreferTerm)
        .auto_add_history(true)
        .history_ignore_space(true)
        .max_history_size(HISTORY_LINES)?;
    let mut editor = DefaultEditor::with_config(config.build())?;
    editor.bind_sequence(KeyEvent(KeyCode::Enter, Modifiers::ALT), Cmd::Newline);
    editor.bind_sequence(KeyEvent::ctrl('J'), Cmd::Newline);
    #[cfg(windows)]
    editor.bind_sequence(
        KeyEvent(KeyCode::Enter, Modifiers::NONE),
        rustyline::EventHandler::Conditional(Box::new(crate::windows::PastedEnter)),
    );
    Ok(editor)
}

/// A slash and a word, and the rest. A path or a comment at the start of a message is none.
fn command(line: &str) -> Option<(&str, &str)> {
    let line = line.strip_prefix('/')?;
    let (word, rest) = line.split_once(char::is_whitespace).unwrap_or((line, ""));
    (!word.is_empty() && word.chars().all(char::is_alphabetic)).then(|| (word, rest.trim()))
}

/// Takes a path as a terminal writes one that is dropped on it, too.
fn typed_path(text: &str) -> PathBuf {
    let unquoted = text.trim_matches(['"', '\'']).replace("\\ ", " ");
    let in_home =
        unquoted.strip_prefix("~/").and_then(|rest| Some(std::env::home_dir()?.join(rest)));
    if Path::new(text).exists() { text.into() } else { in_home.unwrap_or(unquoted.into()) }
}

fn note_waiting<'a>(names: impl Iterator<Item = &'a str>, none: &str) {
    match Vec::from_iter(names).join(", ") {
        names if names.is_empty() => dim_note(none),
        names => dim_note(format_args!("The next message will have {names}.")),
    }
}

fn report(error: &(dyn std::error::Error + 'static), remark: &str) {
    let line = format!("{} {} {remark}", style("error:").for_stderr().red(), message_of(error));
    note(line.trim_end());
}

impl Chat {
    /// `given` are the messages of the flags. Their system message replaces a saved one.
    pub fn new(
        mut answerer: Answerer,
        flags: LoadFlags,
        path: PathBuf,
        saved: Option<Conversation>,
        given: Vec<Message>,
        files: Vec<Attachment>,
        images: Vec<Image>,
    ) -> Self {
        let mut saved = saved.unwrap_or_default();
        saved.complete(&mut answerer.options);
        let mut messages = saved.messages();
        messages.retain(|message| message.role != "system" || given.is_empty());
        let turns = given.iter().filter(|it| ["user", "assistant"].contains(&&*it.role));
        turns.for_each(|turn| saved.push(turn));
        messages.splice(..0, given);
        let store =
            Store::open().ok().filter(|store| std::fs::create_dir_all(store.home()).is_ok());
        Self { answerer, flags, path, messages, saved, files, images, last: None, store }
    }

    pub fn run(mut self) -> Result {
        let (mut editor, history) =
            (editor()?, self.store.as_ref().map(|it| it.home().join("history")));
        // It does without a history that cannot be read or written.
        history.iter().for_each(|path| drop(editor.load_history(path)));
        ctrlc::set_handler(|| INTERRUPTED.store(true, Ordering::Relaxed))?;
        dim_note(format_args!("{} /help lists the commands.", self.whereabouts()));
        if !self.saved.title().is_empty() {
            let title = self.saved.title().replace(char::is_control, " ");
            dim_note(format_args!("Continuing “{title}”, after {} messages.", self.turns()));
        }
        loop {
            note("");
            let line = match self.warm_during(|| editor.readline("> ")) {
                Ok(line) => line,
                Err(ReadlineError::Interrupted) => {
                    dim_note("Ctrl-D or /bye leaves.");
                    continue;
                }
                Err(ReadlineError::Eof) => return Ok(()),
                Err(error) => return Err(format!("cannot read the terminal: {error}.").into()),
            };
            history.iter().for_each(|path| drop(editor.append_history(path)));
            match command(&line) {
                Some(("bye" | "exit" | "quit", _)) => return Ok(()),
                Some((word, rest)) => {
                    self.obey(word, rest).unwrap_or_else(|error| report(&*error, ""))
                }
                None if line.trim().is_empty() => {}
                None => self.say(line.trim_matches('\n'), line.starts_with(char::is_whitespace))?,
            }
        }
    }

    fn obey(&mut self, command: &str, rest: &str) -> Result {
        match (command, rest) {
            ("help", _) => note(HELP),
            ("clear", _) => self.clear(),
            ("system", text) => self.system(text),
            ("stats", _) => self.show_statistics(),
            ("set", "") => note(variables::show(&self.answerer.options)),
            ("set", line) => dim_note(variables::set(&mut self.answerer.options, line)?),
            ("model", "") => note(self.whereabouts()),
            ("model", name) => self.change_model(name)?,
            ("attach", path) => self.attach(path)?,
            ("image", path) => self.show(path)?,
            (other, _) => note(format_args!(
                "There is no /{other}. /help lists the commands, and a space before it sends it."
            )),
        }
        Ok(())
    }

    /// As the app calls the model.
    fn name(&self) -> String {
        self.store
            .as_ref()
            .map_or_else(|| self.path.display().to_string(), |it| it.name_at(&self.path))
    }

    fn whereabouts(&self) -> String {
        format!("{} on {}.", self.name(), self.answerer.engine.device())
    }

    fn turns(&self) -> usize {
        self.messages.iter().filter(|message| message.role != "system").count()
    }

    /// Fills the expert cache while the user types.
    fn warm_during<T>(&mut self, wait: impl FnOnce() -> T) -> T {
        let Engine::Own(model) = &mut self.answerer.engine else { return wait() };
        let is_waiting = AtomicBool::new(true);
        std::thread::scope(|scope| {
            let warming = scope.spawn(|| {
                let goes_on = || is_waiting.load(Ordering::Relaxed);
                // A read that fails is tried again, and reported, when an answer needs it.
                while goes_on() && model.warm(goes_on).is_ok() {
                    std::thread::park_timeout(MEMORY_CHECK);
                }
            });
            let outcome = wait();
            is_waiting.store(false, Ordering::Relaxed);
            warming.thread().unpark();
            outcome
        })
    }

    /// Nothing on the disk will have a message that `is_private`, or its answer.
    fn say(&mut self, text: &str, is_private: bool) -> Result {
        INTERRUPTED.store(false, Ordering::Relaxed);
        // The text of a conversation that has been deleted must not be sent, and cached, again.
        if !self.saved.title().is_empty() && !self.save() {
            return Ok(());
        }
        // Every later prompt holds it too.
        self.answerer.is_private |= is_private;
        if let Err(error) = self.prepare_for_images() {
            let remedy = if self.images.is_empty() {
                "/clear drops the earlier"
            } else {
                "/image off drops its"
            };
            report(&*error, &format!("The message was not sent. {remedy} images."));
            return Ok(());
        }
        self.messages.push(Conversation::question(text, &self.files, &self.images));
        let completion = match self.answer() {
            Ok(completion) => completion,
            Err(error) => {
                self.messages.pop();
                let kind = error.downcast_ref().map(siskin::Error::kind);
                let is_own = matches!(self.answerer.engine, Engine::Own(_));
                let is_input =
                    matches!(kind, Some(ErrorKind::ContextFull | ErrorKind::InvalidInput));
                if is_own && !is_input && self.images.is_empty() {
                    return Err(error);
                }
                let files =
                    if self.files.is_empty() { "" } else { " /attach off drops its files." };
                let images =
                    if self.images.is_empty() { "" } else { " /image off drops its images." };
                report(&*error, &format!("The message was not sent.{files}{images}"));
                return Ok(());
            }
        };
        if completion.finish == Finish::Cancelled && completion.text.is_empty() {
            self.messages.pop();
            dim_note("Stopped before any answer, so the message is left out.");
        } else {
            self.messages.push(Message::new("assistant", &completion.text));
            if completion.finish == Finish::Cancelled {
                dim_note("Stopped.");
            }
            let (files, images) =
                (std::mem::take(&mut self.files), std::mem::take(&mut self.images));
            if !is_private {
                self.saved.push_exchange(text, &files, &images, &self.name(), &completion);
                self.save();
            }
        }
        self.last = Some(completion);
        Ok(())
    }

    /// False if the conversation has been deleted, and a new one has begun.
    fn save(&mut self) -> bool {
        let system = self.messages.iter().take_while(|message| message.role == "system");
        let system = Vec::from_iter(system.map(|message| &*message.content)).join("\n\n");
        self.saved.set_up(&system, &self.answerer.options);
        match self.store.as_ref().map_or(Ok(()), |store| self.saved.save(store)) {
            Err(error) if error.kind() == ErrorKind::NotFound => {
                note("This conversation has been deleted in the app.");
                self.messages.clear();
                self.clear();
                return false;
            }
            Err(error) => report(&error, "The chat goes on unsaved."),
            Ok(()) => {}
        }
        true
    }

    fn answer(&mut self) -> Result<Completion> {
        self.answerer.make_room(&mut self.messages)?;
        self.answerer.answer(Prompt::Chat(&self.messages), &INTERRUPTED)
    }

    fn clear(&mut self) {
        self.messages.retain(|message| message.role == "system");
        (self.saved, self.last, self.answerer.is_private) = (Conversation::default(), None, false);
        dim_note("A new conversation begins.");
    }

    fn system(&mut self, text: &str) {
        let current = self.messages.first().filter(|message| message.role == "system");
        if text.is_empty() {
            return note(current.map_or("There is no system message.", |message| &message.content));
        }
        let new = (text != "off").then(|| Message::new("system", text));
        dim_note(if new.is_some() {
            "The system message is set."
        } else {
            "There is no system message now."
        });
        self.messages.splice(..usize::from(current.is_some()), new);
    }

    fn change_model(&mut self, name: &str) -> Result {
        let path = models::find_for_answers(name, self.answerer.quiet)?;
        if path != self.path {
            (self.flags.chat_template, self.flags.vision) = (None, false);
        }
        self.load(path, false).unwrap_or_else(|error| report(&*error, ""));
        dim_note(self.whereabouts());
        Ok(())
    }

    /// If that fails, the present model is loaded again.
    fn load(&mut self, path: PathBuf, sees: bool) -> Result {
        let open =
            |path: &Path, sees| Engine::open(path, &self.flags, true, sees, self.answerer.quiet);
        self.answerer.engine = Engine::Absent;
        match open(&path, sees) {
            Ok((engine, _)) => (self.answerer.engine, self.path) = (engine, path),
            Err(error) => {
                self.answerer.engine = open(&self.path, false).map_or(Engine::Absent, |it| it.0);
                return Err(error);
            }
        }
        Ok(())
    }

    /// Loads the model again with its encoder, at the first prompt that has an image.
    fn prepare_for_images(&mut self) -> Result {
        let has_images =
            !self.images.is_empty() || self.messages.iter().any(|it| !it.images.is_empty());
        if has_images && self.answerer.engine.lacks_encoder() {
            vision::provide(&self.path, self.answerer.quiet, &INTERRUPTED)?;
            self.load(self.path.clone(), true)?;
        }
        Ok(())
    }

    fn attach(&mut self, text: &str) -> Result {
        if text == "off" {
            self.files.clear();
        } else if !text.is_empty() {
            self.files.push(input::attachment(&typed_path(text))?);
            let together = [Conversation::question("", &self.files, &[])];
            input::check_size(&together, None).inspect_err(|_| drop(self.files.pop()))?;
        }
        note_waiting(self.files.iter().map(|file| &*file.name), "No file is attached.");
        Ok(())
    }

    fn show(&mut self, text: &str) -> Result {
        if text == "off" {
            self.images.clear();
        } else if !text.is_empty() {
            input::add_image(&mut self.images, &typed_path(text))?;
            INTERRUPTED.store(false, Ordering::Relaxed);
            vision::provide(&self.path, self.answerer.quiet, &INTERRUPTED)
                .inspect_err(|_| drop(self.images.pop()))?;
        }
        note_waiting(self.images.iter().map(Image::name), "No image is attached.");
        Ok(())
    }

    fn show_statistics(&self) {
        let (engine, turns) = (&self.answerer.engine, self.turns());
        let used = self.last.as_ref().map_or(0, |last| last.prompt_tokens + last.generated_tokens);
        note(format_args!("Device       {}", engine.device()));
        if let context @ 1.. = engine.context() {
            let used = used.min(context);
            note(format_args!("Context      {used} of {context} tokens, in {turns} messages"));
        }
        if let Engine::Own(model) = engine {
            let plan = model.plan();
            let cached = plan.expert_slots.max(plan.gpu.as_ref().map_or(0, |gpu| gpu.expert_slots));
            let experts = format!(", with room for {cached} of {} experts", plan.experts);
            let experts = if plan.experts > 0 { &experts } else { "" };
            note(format_args!("Budget       {:.0} MiB{experts}", mebibytes(plan.budget_bytes)));
        }
        if let Some(last) = &self.last {
            note(format_args!("Last answer  {}", self.answerer.statistics(last)));
        }
    }
}
