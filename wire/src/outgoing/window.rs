//! How much of what goes to a group may be unacknowledged.

const SMALLEST: u64 = 32 << 10;

/// It shrinks by what is lost and grows by an eighth of what arrives. So a receiver that overflows
/// closes it quickly, while scattered loss, which slowing down would not cure, does not.
pub struct Window {
    size: u64,
    /// What the smallest receiver can have waiting.
    ceiling: u64,
}

impl Window {
    pub fn new() -> Self {
        Self { size: u64::MAX, ceiling: SMALLEST }
    }

    pub fn size(&self) -> u64 {
        self.size.min(self.ceiling)
    }

    pub fn set_ceiling(&mut self, ceiling: u64) {
        self.ceiling = ceiling.max(SMALLEST);
    }

    pub fn acknowledged(&mut self, bytes: u64) {
        self.size = self.size() + bytes / 8;
    }

    pub fn lost(&mut self, bytes: u64) {
        self.size = self.size().saturating_sub(bytes).max(SMALLEST);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn after_rounds_losing(percent: u64) -> u64 {
        let mut window = Window::new();
        window.set_ceiling(1 << 20);
        for _ in 0..100 {
            let sent = window.size();
            window.lost(sent * percent / 100);
            window.acknowledged(sent);
        }
        window.size()
    }

    #[test]
    fn scattered_loss_leaves_it_open_and_heavy_loss_closes_it() {
        assert_eq!(after_rounds_losing(5), 1 << 20);
        assert!(after_rounds_losing(30) < 2 * SMALLEST);
    }
}
