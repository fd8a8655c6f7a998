//! Policy, model and use in; shares, paces and a quantum out. Nothing here sees a request or a clock.

mod account;
mod floor;
mod guard;
mod limits;
mod quantum;
mod shares;
mod watermark;

pub(crate) use self::account::Account;
pub use self::account::Usage;
pub use self::floor::{Floor, Want};
pub use self::guard::Guard;
pub(crate) use self::limits::{Limits, Pressure};
pub(crate) use self::quantum::{Quantum, Rivals, Yield};
pub use self::shares::{Claim, Divider, Share};
pub use self::watermark::Watermarks;
