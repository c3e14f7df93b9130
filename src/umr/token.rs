//! What stands for posted requests.

use crate::wire::Key;

/// The requests of one batch, for asking the queue that issued it how they ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "a request has taken effect only once its token is done"]
pub struct Token {
    pub(super) queue: u64,
    /// The ring positions that the batch's WQEs lie between.
    pub(super) from: u64,
    pub(super) to: u64,
    pub(super) key_index: Option<u32>,
}

impl Token {
    /// The same batch, but only its requests on `key`: the others may fail.
    #[inline]
    pub fn about(self, key: Key) -> Self {
        Self { key_index: Some(key.index()), ..self }
    }
}
