//! JSON and numbers as Python writes them, which is what models were trained on.

use std::io::{self, Write};

use serde::Serialize;
use serde_json::ser::Formatter;

pub fn dumps(value: &impl Serialize, indent: Option<usize>) -> serde_json::Result<String> {
    let formatter = Python { indent, depth: 0, filled: false };
    let mut serializer = serde_json::Serializer::with_formatter(Vec::new(), formatter);
    value.serialize(&mut serializer)?;
    Ok(String::from_utf8(serializer.into_inner()).expect("JSON is UTF-8"))
}

/// Rust's `Debug` changes to an exponent just where Python does, but writes it more briefly.
pub fn float(value: f64) -> String {
    let text = format!("{value:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}

struct Python {
    indent: Option<usize>,
    depth: usize,
    /// Whether the innermost list or object has had an item.
    filled: bool,
}

impl Python {
    fn open<W: Write + ?Sized>(&mut self, to: &mut W, bracket: &[u8]) -> io::Result<()> {
        (self.depth, self.filled) = (self.depth + 1, false);
        to.write_all(bracket)
    }

    fn close<W: Write + ?Sized>(&mut self, to: &mut W, bracket: &[u8]) -> io::Result<()> {
        self.depth -= 1;
        if let (true, Some(indent)) = (std::mem::replace(&mut self.filled, true), self.indent) {
            write!(to, "\n{}", " ".repeat(indent * self.depth))?;
        }
        to.write_all(bracket)
    }
}

impl Formatter for Python {
    fn begin_array<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.open(to, b"[")
    }

    fn end_array<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.close(to, b"]")
    }

    fn begin_object<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.open(to, b"{")
    }

    fn end_object<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        self.close(to, b"}")
    }

    fn begin_array_value<W: Write + ?Sized>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        self.filled = true;
        match (self.indent, first) {
            (None, true) => Ok(()),
            (None, false) => to.write_all(b", "),
            (Some(indent), _) => {
                write!(to, "{}\n{}", if first { "" } else { "," }, " ".repeat(indent * self.depth))
            }
        }
    }

    fn begin_object_key<W: Write + ?Sized>(&mut self, to: &mut W, first: bool) -> io::Result<()> {
        self.begin_array_value(to, first)
    }

    fn begin_object_value<W: Write + ?Sized>(&mut self, to: &mut W) -> io::Result<()> {
        to.write_all(b": ")
    }

    fn write_f64<W: Write + ?Sized>(&mut self, to: &mut W, value: f64) -> io::Result<()> {
        to.write_all(float(value).as_bytes())
    }
}
