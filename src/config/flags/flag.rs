//! The types that describe one flag in the flag tables.

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Type {
    Bool,
    /// A switch whose value may also be the next word, as in Triton.
    TritonBool,
    /// A whole number in this range.
    Int(i64, i64),
    Text,
    /// One of these words, in any case.
    Choice(&'static [&'static str]),
    /// One or more values, as separate arguments.
    List(&'static Type),
}

#[derive(Clone, Copy, Debug)]
pub enum Effect {
    /// The flag works, and this is its help text.
    Works(&'static str),
    /// The flag has no effect, for this reason.
    Inert(&'static str),
    /// Any value but the default is refused, for this reason.
    Refused(&'static str),
}

#[derive(Clone, Copy, Debug)]
pub struct Flag {
    pub name: &'static str,
    pub kind: Type,
    pub default: &'static str,
    pub effect: Effect,
}

pub(super) const PORT: Type = Type::Int(0, 65535);
pub(super) const BYTES: Type = Type::Int(0, i64::MAX);

pub(super) const fn flag(name: &'static str, kind: Type, default: &'static str, effect: Effect) -> Flag {
    Flag { name, kind, default, effect }
}
