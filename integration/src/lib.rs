//! What the tests, the demo and the benchmark share.

pub mod cost;
pub mod figures;
pub mod flow;
pub mod fuzz;
pub mod lab;
pub mod scenario;

/// Makes two tests of each function, which get three hosts of each kind. Call it with
/// parentheses, or rustfmt skips the functions.
#[macro_export]
macro_rules! on_both_back_ends {
    ($(fn $name:ident($lab:ident: &mut Lab) $body:block)*) => {
        mod verbs {
            use super::*;
            $(#[test] #[ignore = "needs the lab: ./x test"]
            fn $name() { let $lab = &mut *Lab::shared(); $body })*
        }
        mod sockets {
            use super::*;
            $(#[test] #[ignore = "needs network namespaces: ./x test"]
            fn $name() { let $lab = &mut Lab::start($crate::lab::Kind::Namespaces, 3); $body })*
        }
    };
}
