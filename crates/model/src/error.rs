use std::io;

pub type Result<T, E = Error> = std::result::Result<T, E>;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    #[error("cannot read {file}: {source}")]
    Io { file: String, source: io::Error },
    #[error("{file} is missing. {remedy}")]
    Missing { file: String, remedy: &'static str },
    #[error("{file} is damaged: {problem}. Download it again.")]
    Damaged { file: String, problem: String },
    #[error("{file}: {what} is not supported. {remedy}")]
    Unsupported { file: String, what: String, remedy: String },
}

impl Error {
    /// Reports an early end as damage, and any other failure as it is.
    pub fn io(file: impl Into<String>, source: io::Error) -> Self {
        match source.kind() {
            io::ErrorKind::UnexpectedEof => Self::damaged(file, "it is truncated"),
            _ => Self::Io { file: file.into(), source },
        }
    }

    pub fn damaged(file: impl Into<String>, problem: impl ToString) -> Self {
        Self::Damaged { file: file.into(), problem: problem.to_string() }
    }

    pub fn unsupported(
        file: impl Into<String>,
        what: impl Into<String>,
        remedy: impl Into<String>,
    ) -> Self {
        Self::Unsupported { file: file.into(), what: what.into(), remedy: remedy.into() }
    }
}
