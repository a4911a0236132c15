//! The structure of a message type, boiled down to a fingerprint that two nodes can compare.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, VecDeque};
use std::fmt;
use std::marker::PhantomData;
use std::rc::Rc;
use std::sync::Arc;
use std::{net, num, ops, time};

use serde::{Deserialize, Serialize};

use crate::Name;

/// A type that can describe its structure. Derive it.
///
/// The names, order and types of fields and variants count. The names of types and modules do not.
pub trait Schema {
    /// Writes the structure out.
    fn describe(description: &mut Description);
}

/// A structure being written out as text.
#[derive(Debug, Default)]
pub struct Description {
    text: String,
    open: Vec<&'static str>,
}

impl Description {
    /// The description of `T`.
    pub fn of<T: Schema + ?Sized>() -> String {
        let mut description = Self::default();
        description.part::<T>();
        description.text
    }

    /// Adds literal text.
    pub fn text(&mut self, text: &str) -> &mut Self {
        self.text.push_str(text);
        self
    }

    /// Adds a type. One that contains itself is referred to by how far out it is.
    pub fn part<T: Schema + ?Sized>(&mut self) -> &mut Self {
        let name = std::any::type_name::<T>();
        if let Some(distance) = self.open.iter().rev().position(|open| *open == name) {
            return self.text(&format!("^{distance}"));
        }
        self.open.push(name);
        T::describe(self);
        self.open.pop();
        self
    }
}

/// What is compared when a publisher and a subscriber meet.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct TypeTag {
    /// For people. It is not compared.
    pub name: Name,
    /// A hash of the type's structure and layout.
    pub fingerprint: u64,
    /// The start of its description, to say where two types differ.
    structure: Arc<str>,
}

/// How much of a description is sent.
const LONGEST_STRUCTURE: usize = 8 << 10;

impl TypeTag {
    #[doc(hidden)]
    pub fn new(name: &str, layout: &str, structure: &str) -> Self {
        let fingerprint = xxhash_rust::xxh3::xxh3_64([layout, structure].concat().as_bytes());
        let structure = structure[..structure.floor_char_boundary(LONGEST_STRUCTURE)].into();
        Self { name: Name::lossy(name), fingerprint, structure }
    }

    /// The tag of requests of this type that are answered with that one.
    #[doc(hidden)]
    pub fn answered_by(&self, reply: &Self) -> Self {
        Self::new(
            &format!("requests {} -> {}", self.name, reply.name),
            &format!("{} {}", self.fingerprint, reply.fingerprint),
            &format!("?{{request:{},reply:{},}}", self.structure, reply.structure),
        )
    }

    pub(crate) fn is_sound(&self) -> bool {
        self.structure.len() <= LONGEST_STRUCTURE
    }

    /// The first field in which the two differ, if both have fields and one does.
    pub(crate) fn first_difference(&self, other: &Self) -> Option<Difference> {
        let (ours, theirs) = (&*self.structure, &*other.structure);
        let differs = |((_, ours), theirs): &((usize, char), char)| ours != theirs;
        let ((at, _), _) = ours.char_indices().zip(theirs.chars()).find(differs)?;
        // Where the present field or variant starts, in each struct or enum that is open.
        let mut open = Vec::new();
        for (index, character) in ours[..at].char_indices() {
            match (character, open.last_mut()) {
                ('{' | '(', _) => open.push(Some(index + 1)),
                ('<' | '[', _) => open.push(None),
                ('}' | ')' | '>' | ']', _) => drop(open.pop()),
                (',' | '|', Some(Some(start))) => *start = index + 1,
                _ => {}
            }
        }
        let starts: Vec<usize> = open.into_iter().flatten().collect();
        let (&start, outer) = starts.split_last()?;
        let names = outer.iter().map(|&start| name_in(&ours[start..]));
        let mut path: Vec<_> = names.filter(|name| !name.is_empty()).collect();
        let [published, subscribed] = [ours, theirs].map(|it| field_in(&it[start..]));
        let field = name_in(if published.is_empty() { subscribed } else { published });
        path.extend((!field.is_empty()).then_some(field));
        let shown = |text: &str| Name::lossy(if text.is_empty() { "nothing" } else { text });
        let field = Name::lossy(&path.join("."));
        Some(Difference { field, published: shown(published), subscribed: shown(subscribed) })
    }
}

/// The first field or variant.
fn field_in(fields: &str) -> &str {
    let (fields, mut depth) = (fields.trim_start_matches('|'), 0);
    let end = fields.find(|character| {
        depth += i32::from("{(<[".contains(character)) - i32::from("})>]".contains(character));
        depth < 0 || (depth == 0 && ",|".contains(character))
    });
    fields[..end.unwrap_or(fields.len())].trim_end_matches("{}")
}

fn name_in(field: &str) -> &str {
    field
        .split(|character: char| !character.is_alphanumeric() && character != '_')
        .next()
        .unwrap_or(field)
}

/// Where two types first differ.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "they first differ at `{field}`: the publisher has {published}, the subscriber {subscribed}"
)]
#[non_exhaustive]
pub struct Difference {
    /// The names that lead to the field or variant, joined by dots.
    pub field: Name,
    pub published: Name,
    pub subscribed: Name,
}

impl fmt::Display for TypeTag {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (fingerprint {:016x})", self.name, self.fingerprint)
    }
}

macro_rules! named {
    ($($(#[$($extra:tt)*])? $type:ty = $name:literal $(<$($part:ident),*>)?;)*) => {$(
        impl<$($($part: Schema,)*)? $($($extra)*)?> Schema for $type {
            fn describe(description: &mut Description) {
                description.text($name) $(.text("<") $(.part::<$part>().text(","))* .text(">"))?;
            }
        }
    )*};
}

named! {
    () = "()"; bool = "bool"; char = "char"; f32 = "f32"; f64 = "f64";
    u8 = "u8"; u16 = "u16"; u32 = "u32"; u64 = "u64"; u128 = "u128"; usize = "usize";
    i8 = "i8"; i16 = "i16"; i32 = "i32"; i64 = "i64"; i128 = "i128"; isize = "isize";
    num::NonZeroU8 = "NonZeroU8"; num::NonZeroU16 = "NonZeroU16"; num::NonZeroU32 = "NonZeroU32";
    num::NonZeroU64 = "NonZeroU64"; num::NonZeroU128 = "NonZeroU128";
    num::NonZeroUsize = "NonZeroUsize"; num::NonZeroIsize = "NonZeroIsize";
    num::NonZeroI8 = "NonZeroI8"; num::NonZeroI16 = "NonZeroI16"; num::NonZeroI32 = "NonZeroI32";
    num::NonZeroI64 = "NonZeroI64"; num::NonZeroI128 = "NonZeroI128";
    str = "str"; String = "String"; std::ffi::CString = "CString"; time::Duration = "Duration";
    net::IpAddr = "IpAddr"; net::Ipv4Addr = "Ipv4Addr"; net::Ipv6Addr = "Ipv6Addr";
    net::SocketAddr = "SocketAddr"; net::SocketAddrV4 = "SocketAddrV4";
    net::SocketAddrV6 = "SocketAddrV6";
    [T] = "slice"<T>; Vec<T> = "Vec"<T>; VecDeque<T> = "Vec"<T>;
    Option<T> = "Option"<T>; Result<T, E> = "Result"<T, E>;
    ops::Range<T> = "Range"<T>; ops::RangeInclusive<T> = "RangeInclusive"<T>;
    BTreeMap<K, V> = "BTreeMap"<K, V>; BTreeSet<K> = "BTreeSet"<K>;
    #[S] HashMap<K, V, S> = "HashMap"<K, V>;
    #[S] HashSet<K, S> = "HashSet"<K>;
    #[T: ?Sized] PhantomData<T> = "()";
    (A,) = ""<A>; (A, B) = ""<A, B>; (A, B, C) = ""<A, B, C>; (A, B, C, D) = ""<A, B, C, D>;
    (A, B, C, D, E) = ""<A, B, C, D, E>; (A, B, C, D, E, F) = ""<A, B, C, D, E, F>;
    (A, B, C, D, E, F, G) = ""<A, B, C, D, E, F, G>;
    (A, B, C, D, E, F, G, H) = ""<A, B, C, D, E, F, G, H>;
}

macro_rules! pointers {
    ($($pointer:ident),*) => {$(
        impl<T: Schema + ?Sized> Schema for $pointer<T> {
            fn describe(description: &mut Description) {
                description.text(concat!(stringify!($pointer), "<")).part::<T>().text(">");
            }
        }
    )*};
}

pointers!(Box, Rc, Arc);

impl<T: Schema, const N: usize> Schema for [T; N] {
    fn describe(description: &mut Description) {
        description.text("[").part::<T>().text(&format!(";{N}]"));
    }
}
