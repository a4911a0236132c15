//! Which of a sender's counters have been seen.

const WORDS: u64 = 32;

/// It tells the last 1,984 or more apart. Any older counts as seen, and is repaired like a loss.
#[derive(Default)]
pub struct Window {
    newest_word: u64,
    seen: [u64; WORDS as usize],
}

impl Window {
    pub fn is_new(&self, counter: u64) -> bool {
        let word = counter / 64;
        word > self.newest_word
            || (self.newest_word - word < WORDS
                && self.seen[(word % WORDS) as usize] >> (counter % 64) & 1 == 0)
    }

    /// For a counter that is new.
    pub fn mark(&mut self, counter: u64) {
        let word = counter / 64;
        for passed in (self.newest_word + 1..=word).take(WORDS as usize) {
            self.seen[(passed % WORDS) as usize] = 0;
        }
        self.newest_word = self.newest_word.max(word);
        self.seen[(word % WORDS) as usize] |= 1 << (counter % 64);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_counter_passes_twice_and_every_recent_one_passes_once() {
        let (mut random, mut window) = (fastrand::Rng::with_seed(1), Window::default());
        let (mut seen, mut newest) = (std::collections::BTreeSet::new(), 0u64);
        for _ in 0..200_000 {
            let counter = (newest + if random.u8(..) == 0 { random.u64(..9000) } else { 5 })
                .saturating_sub(random.u64(..50).pow(2));
            if window.is_new(counter) {
                assert!(seen.insert(counter));
                window.mark(counter);
            } else {
                assert!(seen.contains(&counter) || counter + 1984 < newest);
            }
            newest = newest.max(counter);
        }
    }
}
