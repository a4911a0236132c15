//! Users' text. It is checked where it enters, from the network too, so it is safe to print.

use std::borrow::Borrow;
use std::fmt;
use std::ops::Deref;
use std::str::FromStr;
use std::sync::Arc;

use serde::{Deserialize, Deserializer, Serialize, Serializer};

const MAX_LEN: usize = 255;

/// Why some text cannot be a topic or a name.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("invalid {what} {text:?}: {reason}")]
pub struct InvalidName {
    what: &'static str,
    text: String,
    reason: &'static str,
}

/// Characters that would move a terminal's cursor, break a log's line, or reorder what follows.
fn is_unprintable(character: char) -> bool {
    character.is_control() || matches!(character, '\u{2028}'..='\u{202e}' | '\u{2066}'..='\u{2069}')
}

fn name_fault(text: &str) -> Option<&'static str> {
    if text.is_empty() {
        Some("it is empty")
    } else if text.len() > MAX_LEN {
        Some("it is longer than 255 bytes")
    } else {
        text.contains(is_unprintable).then_some("it holds a control character")
    }
}

fn topic_fault(text: &str) -> Option<&'static str> {
    if text.contains(['*', '>']) {
        return Some("`*` and `>` are for subscribers; name one topic, such as quotes.eurusd");
    }
    words_fault(text)
}

fn pattern_fault(text: &str) -> Option<&'static str> {
    if text.split('.').any(|word| word.len() > 1 && word.contains(['*', '>'])) {
        Some("a wildcard stands for whole words, as in quotes.*.bid or quotes.>")
    } else if text.contains(">.") {
        Some("`>` stands for all the rest, so it comes last")
    } else {
        words_fault(text)
    }
}

fn words_fault(text: &str) -> Option<&'static str> {
    if text.contains(char::is_whitespace) {
        Some("it holds white space; join words with dots, as in quotes.eurusd")
    } else {
        let empty_word = text.split('.').any(str::is_empty);
        name_fault(text).or(empty_word.then_some("each dot needs a word on both sides"))
    }
}

macro_rules! checked_text {
    ($(#[$doc:meta])* $name:ident, $what:literal, $fault:ident) => {
        $(#[$doc])*
        #[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Hash)]
        pub struct $name(Arc<str>);

        impl $name {
            /// Checks `text`.
            pub fn new(text: &str) -> Result<Self, InvalidName> {
                match $fault(text) {
                    None => Ok(Self(text.into())),
                    Some(reason) => {
                        Err(InvalidName { what: $what, text: text.chars().take(64).collect(), reason })
                    }
                }
            }
        }

        impl Deref for $name {
            type Target = str;

            fn deref(&self) -> &str {
                &self.0
            }
        }

        impl FromStr for $name {
            type Err = InvalidName;

            fn from_str(text: &str) -> Result<Self, InvalidName> {
                Self::new(text)
            }
        }

        impl AsRef<str> for $name {
            fn as_ref(&self) -> &str {
                self
            }
        }

        impl Borrow<str> for $name {
            fn borrow(&self) -> &str {
                self
            }
        }

        impl PartialEq<str> for $name {
            fn eq(&self, other: &str) -> bool {
                *self.0 == *other
            }
        }

        impl PartialEq<&str> for $name {
            fn eq(&self, other: &&str) -> bool {
                *self.0 == **other
            }
        }

        impl fmt::Display for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                f.pad(&self.0)
            }
        }

        impl fmt::Debug for $name {
            fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
                fmt::Debug::fmt(&self.0, f)
            }
        }

        impl Serialize for $name {
            fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
                serializer.serialize_str(&self.0)
            }
        }

        impl<'de> Deserialize<'de> for $name {
            fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
                Self::new(<&str>::deserialize(deserializer)?).map_err(serde::de::Error::custom)
            }
        }
    };
}

checked_text! {
    /// The name of a node, a cluster or a type: 1 to 255 bytes of printable text.
    Name, "name", name_fault
}
checked_text! {
    /// Words joined by dots, such as `quotes.eurusd`, in at most 255 bytes.
    Topic, "topic", topic_fault
}

checked_text! {
    /// A topic in which `*` may stand for any one word, and a last `>` for one word or more.
    Pattern, "pattern", pattern_fault
}

/// The first word of the topics that carry replies. No wildcard stands for it.
pub const REPLIES: &str = "_reply";

/// Where a pattern has its wildcards. Of each shape, at most one pattern matches a topic.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Shape {
    /// Those before any `>`.
    words: u8,
    stars: u128,
    has_tail: bool,
}

impl Shape {
    pub fn pattern_for(self, topic: &Topic) -> Option<Pattern> {
        let (mut words, mut pattern) = (topic.split('.'), String::with_capacity(topic.len()));
        for index in 0..self.words {
            let word = words.next()?;
            pattern.extend([if self.stars >> index & 1 == 1 { "*" } else { word }, "."]);
        }
        if self.has_tail {
            pattern.push('>');
        } else {
            pattern.pop();
        }
        Some(Pattern(pattern.into())).filter(|pattern| pattern.matches(topic))
    }
}

impl Pattern {
    /// Whether a subscriber to this pattern gets that topic.
    pub fn matches(&self, topic: &Topic) -> bool {
        let mut words = topic.split('.');
        let is_hidden = words.clone().next() == Some(REPLIES) && self.starts_with(['*', '>']);
        let fits =
            |part| words.next().is_some_and(|word| matches!(part, "*" | ">") || part == word);
        self.split('.').all(fits) && (self.ends_with('>') || words.next().is_none()) && !is_hidden
    }

    /// Whether some topic matches both.
    pub fn overlaps(&self, other: &Self) -> bool {
        let (mut ours, mut theirs) = (self.split('.'), other.split('.'));
        loop {
            match (ours.next(), theirs.next()) {
                (None, None) | (Some(">"), Some(_)) | (Some(_), Some(">")) => return true,
                (Some(a), Some(b)) if a == b || a == "*" || b == "*" => {}
                _ => return false,
            }
        }
    }

    pub(crate) fn shape(&self) -> Shape {
        let mut shape = Shape { words: 0, stars: 0, has_tail: self.ends_with('>') };
        for word in self.split('.').filter(|word| *word != ">") {
            shape.stars |= u128::from(word == "*") << shape.words;
            shape.words += 1;
        }
        shape
    }

    /// What all its topics start with. That need not be a topic itself, but sorts like one.
    pub(crate) fn prefix(&self) -> Topic {
        Topic(self.find(['*', '>']).map_or(self.0.clone(), |end| self[..end].into()))
    }

    pub(crate) fn is_exact(&self) -> bool {
        !self.contains(['*', '>'])
    }
}

impl Name {
    /// As much of `text` as can be a name.
    pub fn lossy(text: &str) -> Self {
        let text = text.replace(is_unprintable, "?");
        Self(if text.is_empty() { "?" } else { &text[..text.floor_char_boundary(MAX_LEN)] }.into())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn topics_are_dotted_words() {
        for good in ["a", "quotes.eur-usd_1", "kurse.zürich", &"x".repeat(255)] {
            assert_eq!(Topic::new(good).unwrap(), good);
        }
        for bad in ["", ".a", "a.", "a..b", "a b", "a.*", "a.>", "a\u{1b}[2J", &"x".repeat(256)] {
            assert!(Topic::new(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_wildcard_is_a_whole_word_and_the_tail_comes_last() {
        for good in ["*", ">", "a.*.c", "*.*.>", "a", &["*"; 128].join(".")] {
            assert_eq!(Pattern::new(good).unwrap().shape().stars > 0, good.contains('*'));
        }
        for bad in ["", "a*", "a.>b", ">.a", "a.>.>", "**", "a..*", "* ", &["*"; 129].join(".")] {
            assert!(Pattern::new(bad).is_err(), "{bad:?}");
        }
    }

    #[test]
    fn a_star_is_one_word_and_a_tail_one_or_more() {
        let topics = ["a", "a.b", "a.b.c", "a.x.c", "ab.b", "_reply.b"];
        for (pattern, matched) in [
            ("a.b", "a.b"),
            ("*", "a"),
            ("a.*.c", "a.b.c a.x.c"),
            ("*.b", "a.b ab.b"),
            ("a.>", "a.b a.b.c a.x.c"),
            ("*.b.>", "a.b.c"),
            (">", "a a.b a.b.c a.x.c ab.b"),
            ("_reply.>", "_reply.b"),
        ] {
            let pattern = Pattern::new(pattern).unwrap();
            let found = topics.into_iter().filter(|it| pattern.matches(&Topic::new(it).unwrap()));
            assert!(found.eq(matched.split(' ')), "{pattern}");
        }
    }

    #[test]
    fn patterns_overlap_if_a_topic_could_match_both() {
        let overlaps =
            |other| Pattern::new("a.*.c").unwrap().overlaps(&Pattern::new(other).unwrap());
        assert_eq!(
            ["*.b.*", "a.>", "a.b", "a.b.c.>", "b.>"].map(overlaps),
            [true, true, false, false, false]
        );
    }

    #[test]
    fn a_refusal_prints_no_control_character() {
        let error = Name::new("a\u{1b}[2J\u{202e}").unwrap_err().to_string();
        assert_eq!(error, r#"invalid name "a\u{1b}[2J\u{202e}": it holds a control character"#);
    }

    #[test]
    fn any_text_can_be_made_a_name() {
        for text in ["", "a\nb", &"é".repeat(200)] {
            assert!(Name::new(&Name::lossy(text)).is_ok());
        }
    }
}
