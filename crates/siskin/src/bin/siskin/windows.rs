//! What a Windows console does otherwise than a terminal.

use rustyline::{Cmd, ConditionalEventHandler, Event, EventContext, RepeatCount};

unsafe extern "C" {
    /// Whether a key is waiting to be read.
    safe fn _kbhit() -> i32;
}

#[link(name = "kernel32")]
unsafe extern "system" {
    fn GetConsoleProcessList(ids: *mut u32, room: u32) -> u32;
}

/// Whether it was started by a double click: no shell shares its console.
pub fn was_clicked() -> bool {
    // SAFETY: there is room for the one id that it may write.
    std::env::args_os().len() == 1 && unsafe { GetConsoleProcessList(&mut 0, 1) } == 1
}

/// A console does not mark a paste. An Enter with more keys right behind it is taken for a part of one.
pub struct PastedEnter;

impl ConditionalEventHandler for PastedEnter {
    fn handle(&self, _: &Event, _: RepeatCount, _: bool, _: &EventContext) -> Option<Cmd> {
        (_kbhit() != 0).then_some(Cmd::Newline)
    }
}
