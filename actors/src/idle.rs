//! What a thread does while it has no work.

use std::task::Waker;
use std::time::Duration;

/// For polling by a thread that will look again anyway. Nothing is spent on registering it.
pub static UNWAKEABLE: &Waker = Waker::noop();

/// About what it costs to sleep and be woken, a few times over.
const ADAPTIVE_SPIN: Duration = Duration::from_micros(50);

/// What the broker's thread, and a thread in a blocking call, do while there is no work.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, strum::Display, strum::EnumString)]
#[strum(serialize_all = "lowercase")]
#[non_exhaustive]
pub enum Idle {
    /// Sleep at once: the least processor time, and the most latency.
    Sleep,
    /// Keep looking for 50 µs, giving way to any thread that wants the core, and then sleep.
    #[default]
    Adaptive,
    /// Never sleep or give way. Each such thread needs a core to itself.
    Spin,
}

impl Idle {
    /// Whether to sleep, after this long without work.
    #[inline]
    #[doc(hidden)]
    pub fn sleeps_after(self, waited: Duration) -> bool {
        match self {
            Self::Sleep => true,
            Self::Adaptive => waited >= ADAPTIVE_SPIN,
            Self::Spin => false,
        }
    }

    /// Comes between two looks for work. Whoever has some for us may be waiting for this core.
    #[inline]
    #[doc(hidden)]
    pub fn give_way(self) {
        if self == Self::Adaptive {
            std::thread::yield_now();
        }
    }
}
