//! How far ahead of its subscribers a stream may run.

use crate::Pacing;

/// Every stream has this much, outside the budget.
pub const SMALLEST_WINDOW: u64 = 64 << 10;

/// The credit that a node's streams share.
pub struct Budget {
    total: u64,
    spare: u64,
    largest_window: u64,
}

impl Budget {
    pub fn new(total: usize, largest_window: usize) -> Self {
        let largest_window = SMALLEST_WINDOW.max(largest_window as u64);
        Self { total: total as u64, spare: total as u64, largest_window }
    }

    pub fn is_short(&self) -> bool {
        self.spare < self.total / 2
    }
}

/// The window doubles while subscribers keep reading, so only busy streams draw on the budget.
pub struct Credit {
    pub limit: u64,
    /// The highest limit ever given. Data sent under it is taken even if the limit has come down.
    pub granted: u64,
    window: u64,
    consumed: u64,
    /// The end of the last delivery whose reading is to be reported.
    marked: u64,
    resumed_at: u64,
    /// Whether to look how far subscribers have read.
    pub is_stale: bool,
}

impl Credit {
    pub fn new(start: u64) -> Self {
        let (limit, window) = (start + SMALLEST_WINDOW, SMALLEST_WINDOW);
        Self {
            limit,
            granted: limit,
            window,
            consumed: start,
            marked: start,
            resumed_at: 0,
            is_stale: false,
        }
    }

    pub fn window(&self) -> u64 {
        self.window
    }

    /// Says whether to hear when the delivery that ends here has been read.
    #[inline]
    pub fn mark(&mut self, through: u64) -> Pacing {
        let due = through - self.marked >= self.window / 4;
        if due {
            // Subscribers that start later get no part of it, and so will not report.
            (self.marked, self.is_stale) = (through, true);
        }
        Pacing { through, report: due, window: self.window }
    }

    /// True if the limit rose.
    pub fn consumed(&mut self, offset: u64, budget: &mut Budget) -> bool {
        if offset <= self.consumed {
            return false;
        }
        let growth = self.window.min(budget.largest_window - self.window).min(budget.spare);
        budget.spare -= growth;
        self.window += growth;
        self.consumed = offset;
        self.limit = self.limit.max(offset + self.window);
        self.granted = self.granted.max(self.limit);
        true
    }

    /// The publisher goes on from here, and takes some credit for granted.
    pub fn resume_at(&mut self, offset: u64, after_gap: bool) {
        self.limit = self.limit.max(offset + SMALLEST_WINDOW);
        self.granted = self.granted.max(self.limit);
        if after_gap {
            self.resumed_at = offset;
        }
    }

    /// Whether there is room, and subscribers have come to the last gap.
    pub fn wants_more(&self, delivered: u64) -> bool {
        self.limit > delivered && self.consumed >= self.resumed_at
    }

    /// Gives back what an idle stream holds, unless its subscribers are behind. True if it did.
    pub fn shrink(&mut self, delivered: u64, budget: &mut Budget) -> bool {
        let shrinks = self.window > SMALLEST_WINDOW && self.consumed >= self.marked;
        if shrinks {
            self.give_back(budget);
            (self.limit, self.marked) = (delivered.max(self.consumed) + self.window, delivered);
            self.granted = self.granted.max(self.limit);
        }
        shrinks
    }

    pub fn give_back(&mut self, budget: &mut Budget) {
        budget.spare += std::mem::replace(&mut self.window, SMALLEST_WINDOW) - SMALLEST_WINDOW;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn busy(budget: &mut Budget) -> Credit {
        let mut credit = Credit::new(0);
        for offset in 1..20 {
            credit.consumed(offset * 16, budget);
        }
        credit
    }

    #[test]
    fn shrinking_leaves_room_to_reach_a_subscriber_that_starts_later() {
        let mut budget = Budget::new(1 << 20, 1 << 20);
        let mut credit = busy(&mut budget);
        credit.consumed(1 << 19, &mut budget);
        assert!(credit.shrink(4096, &mut budget) && credit.limit > 1 << 19);
    }

    #[test]
    fn busy_streams_share_the_budget_and_an_idle_one_gives_its_part_back() {
        let mut budget = Budget::new(1 << 20, 1 << 20);
        let (mut first, second) = (busy(&mut budget), busy(&mut budget));
        assert_eq!((first.window, second.window), (1 << 20, 2 * SMALLEST_WINDOW));
        assert!(budget.is_short());

        assert!(first.shrink(4096, &mut budget));
        assert_eq!(first.limit, 4096 + SMALLEST_WINDOW);
        assert_eq!(busy(&mut budget).window, 1 << 20);
    }
}
