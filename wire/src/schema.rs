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
#[derive(Default)]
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
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct TypeTag {
    /// For people. It is not compared.
    pub name: Name,
    /// A hash of the type's structure and layout.
    pub fingerprint: u64,
}

impl TypeTag {
    #[doc(hidden)]
    pub fn new(name: &str, description: &str) -> Self {
        let fingerprint = xxhash_rust::xxh3::xxh3_64(description.as_bytes());
        Self { name: Name::lossy(name), fingerprint }
    }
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
