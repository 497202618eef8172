use super::vocabulary::Vocabulary;

/// Stands for a space in a vocabulary of characters.
pub const SPACE: char = '\u{2581}';

/// The symbols that merging starts from.
pub struct Alphabet {
    /// Every byte is spelled as a printable character, as in GPT-2. Otherwise characters stand
    /// for themselves, and unknown ones become `<0xNN>` tokens.
    byte_level: bool,
    byte_tokens: [Option<u32>; 256],
}

impl Alphabet {
    pub fn new(vocabulary: &Vocabulary, byte_level: bool) -> Self {
        let spelling = |byte: usize| match byte_level {
            true => printable(byte as u8).to_string(),
            false => format!("<0x{byte:02X}>"),
        };
        Self {
            byte_level,
            byte_tokens: std::array::from_fn(|byte| vocabulary.id(spelling(byte).as_bytes())),
        }
    }

    /// How the vocabulary would write this text.
    pub fn spell(&self, text: &str) -> String {
        match self.byte_level {
            true => text.bytes().map(printable).collect(),
            false => text.chars().map(visible).collect(),
        }
    }

    pub fn symbols(&self, vocabulary: &Vocabulary, word: &str) -> Vec<u32> {
        let mut symbols = Vec::with_capacity(word.len());
        for character in word.chars() {
            let character = if self.byte_level { character } else { visible(character) };
            let mut buffer = [0; 4];
            let bytes = character.encode_utf8(&mut buffer).as_bytes();
            match (!self.byte_level).then(|| vocabulary.id(bytes)).flatten() {
                Some(token) => symbols.push(token),
                None => symbols
                    .extend(bytes.iter().filter_map(|&byte| self.byte_tokens[usize::from(byte)])),
            }
        }
        symbols
    }

    /// The bytes that a spelling stands for.
    pub fn bytes(&self, spelling: &str) -> Vec<u8> {
        if self.byte_level {
            let byte = |character| (0..=255).find(|&byte| printable(byte) == character);
            return spelling
                .chars()
                .map(byte)
                .collect::<Option<_>>()
                .unwrap_or_else(|| spelling.into());
        }
        let digits = spelling.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>'));
        match digits.filter(|digits| digits.len() == 2).map(|digits| u8::from_str_radix(digits, 16))
        {
            Some(Ok(byte)) => vec![byte],
            _ => spelling.replace(SPACE, " ").into(),
        }
    }
}

fn visible(character: char) -> char {
    if character == ' ' { SPACE } else { character }
}

/// Bytes that do not print move, in their order, to the characters from U+0100 on.
fn printable(byte: u8) -> char {
    let moved = |index: u8| char::from_u32(256 + u32::from(index)).expect("these are letters");
    match byte {
        0..=32 => moved(byte),
        127..=160 => moved(byte - 94),
        173 => moved(67),
        _ => byte.into(),
    }
}
