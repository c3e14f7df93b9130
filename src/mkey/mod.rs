//! Keys, their states and tags, and pools of them. Nothing here posts.

mod key;
mod pool;

pub use key::Mkey;
pub(crate) use key::{State, StateCell};
pub(crate) use pool::Pool;
