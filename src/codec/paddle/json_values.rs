//! JSON values as they stream past, for a reader that builds no tree.

use std::{
    cell::{Cell, RefCell},
    fmt,
};

use bytes::Bytes;
use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Unexpected, Visitor};

use crate::{
    base::{
        error::{Error, Result, error},
        tensor::DType,
    },
    codec::{budget::Charge, json::as_utf8, too_many},
};

/// How deep a value under an unknown key may nest.
const DEEPEST: usize = 32;

pub struct Context<'c> {
    charge: RefCell<&'c mut Charge>,
    /// Our own error, which serde's could carry only as text.
    refusal: Cell<Option<Error>>,
    /// How many string elements the request has had.
    pub strings: Cell<usize>,
}

impl<'c> Context<'c> {
    pub fn new(charge: &'c mut Charge) -> Self {
        Self { charge: charge.into(), refusal: Cell::default(), strings: Cell::default() }
    }

    pub fn charge(&self, bytes: usize) -> Result<()> {
        self.charge.borrow_mut().add(bytes)
    }

    pub fn refuse<E: de::Error>(&self, error: Error) -> E {
        self.refusal.set(Some(error));
        E::custom("refused")
    }
}

#[derive(Clone, Copy)]
pub enum Scalar<'a> {
    Whole(i128),
    Float(f64),
    Bool(bool),
    Text(&'a str),
    /// An element of a list. JavaScript and pandas write NaN so.
    Null,
}

impl Scalar<'_> {
    pub fn whole<T: TryFrom<i128>>(self) -> Option<T> {
        let whole = match self {
            Self::Whole(whole) => whole,
            // Past 2^53 a float may already have lost digits.
            Self::Float(float) if float.fract() == 0.0 && float.abs() < 9e15 => float as i128,
            Self::Text(text) => text.parse().ok()?,
            _ => return None,
        };
        whole.try_into().ok()
    }

    fn float(self) -> Option<f64> {
        match self {
            Self::Whole(whole) => Some(whole as f64),
            Self::Float(float) => Some(float),
            Self::Text(text) => text.parse().ok(),
            Self::Null => Some(f64::NAN),
            Self::Bool(_) => None,
        }
    }

    pub fn boolean(self) -> Option<bool> {
        match self {
            Self::Bool(value) => Some(value),
            Self::Whole(whole @ (0 | 1)) => Some(whole == 1),
            _ => None,
        }
    }

    pub fn text(&self) -> Option<&str> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    pub fn push_as(self, scalar: DType, out: &mut Vec<u8>) -> Option<()> {
        match scalar {
            DType::F32 => {
                let wide = self.float().filter(|wide| (*wide as f32).is_finite() == wide.is_finite())?;
                out.extend_from_slice(&(wide as f32).to_le_bytes());
            }
            DType::F64 => out.extend_from_slice(&self.float()?.to_le_bytes()),
            DType::I64 => out.extend_from_slice(&self.whole::<i64>()?.to_le_bytes()),
            DType::I32 => out.extend_from_slice(&self.whole::<i32>()?.to_le_bytes()),
            DType::U32 => out.extend_from_slice(&self.whole::<u32>()?.to_le_bytes()),
            _ => out.push(self.boolean()?.into()),
        }
        Some(())
    }
}

/// Hands the value of `key`, or each value of its flat array, to `take`, which says `None` to one that does not suit.
struct Scalars<'a, 'c, F> {
    context: &'a Context<'c>,
    key: &'a str,
    expects: &'a dyn fmt::Display,
    place: Place,
    take: &'a mut F,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Place {
    Single,
    List,
    InList,
}

impl<F: FnMut(Scalar) -> Option<Result<()>>> Scalars<'_, '_, F> {
    fn one<E: de::Error>(self, value: Scalar, seen: Unexpected) -> Result<(), E> {
        match (self.place != Place::List).then(|| (self.take)(value)).flatten() {
            Some(taken) => taken.map_err(|error| self.context.refuse(error)),
            None => Err(E::invalid_value(seen, &self)),
        }
    }
}

impl<'de, F: FnMut(Scalar) -> Option<Result<()>>> Visitor<'de> for Scalars<'_, '_, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        match self.place {
            Place::Single => write!(f, "{} in `{}`", self.expects, self.key),
            _ => write!(f, "a flat array of {} values in `{}`", self.expects, self.key),
        }
    }

    fn visit_u64<E: de::Error>(self, value: u64) -> Result<(), E> {
        self.one(Scalar::Whole(value.into()), Unexpected::Unsigned(value))
    }

    fn visit_i64<E: de::Error>(self, value: i64) -> Result<(), E> {
        self.one(Scalar::Whole(value.into()), Unexpected::Signed(value))
    }

    fn visit_f64<E: de::Error>(self, value: f64) -> Result<(), E> {
        self.one(Scalar::Float(value), Unexpected::Float(value))
    }

    fn visit_bool<E: de::Error>(self, value: bool) -> Result<(), E> {
        self.one(Scalar::Bool(value), Unexpected::Bool(value))
    }

    fn visit_str<E: de::Error>(self, value: &str) -> Result<(), E> {
        self.one(Scalar::Text(value), Unexpected::Str(&value[..value.floor_char_boundary(40)]))
    }

    fn visit_unit<E: de::Error>(self) -> Result<(), E> {
        if self.place == Place::InList { self.one(Scalar::Null, Unexpected::Other("null")) } else { Ok(()) }
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<(), A::Error> {
        if self.place != Place::List {
            return Err(de::Error::invalid_type(Unexpected::Other("array"), &self));
        }
        while values.next_element_seed(Any(Scalars { place: Place::InList, take: &mut *self.take, ..self }))?.is_some()
        {
        }
        Ok(())
    }
}

/// Lets a visitor see whatever comes.
pub struct Any<V>(pub V);

impl<'de, V: Visitor<'de>> DeserializeSeed<'de> for Any<V> {
    type Value = V::Value;

    fn deserialize<D: Deserializer<'de>>(self, parser: D) -> Result<V::Value, D::Error> {
        parser.deserialize_any(self.0)
    }
}

/// An object that is being read, just after one of its keys.
pub struct Entry<'a, 'c, A> {
    pub context: &'a Context<'c>,
    pub object: &'a mut A,
    pub key: &'a str,
}

impl<'de, A: MapAccess<'de>> Entry<'_, '_, A> {
    pub fn read(
        self,
        place: Place,
        expects: &dyn fmt::Display,
        mut take: impl FnMut(Scalar) -> Option<Result<()>>,
    ) -> Result<(), A::Error> {
        self.object.next_value_seed(Any(Scalars {
            context: self.context,
            key: self.key,
            expects,
            place,
            take: &mut take,
        }))
    }

    pub fn set<T>(
        self,
        expects: &str,
        place: &mut T,
        convert: impl Fn(Scalar) -> Option<Result<T>>,
    ) -> Result<(), A::Error> {
        self.read(Place::Single, &expects, |value| Some(convert(value)?.map(|value| *place = value)))
    }

    pub fn whole_numbers(self, what: &str, most: usize, list: &mut impl Extend<i64>) -> Result<(), A::Error> {
        let mut count = 0;
        let context = self.context;
        self.read(Place::List, &DType::I32, |value| {
            list.extend([value.whole::<i32>()?.into()]);
            count += 1;
            Some(if count > most { Err(too_many(what, most)) } else { context.charge(size_of::<i64>()) })
        })
    }

    pub fn skip(self) -> Result<(), A::Error> {
        self.object.next_value_seed(Any(Skip { context: self.context, depth: 0 }))
    }
}

/// Calls `each` for every key of an object, and refuses a known key that comes twice. `each` says whether it knew it.
/// Returns the first key that it did not know.
pub fn entries<'de, A: MapAccess<'de>>(
    context: &Context,
    mut object: A,
    mut each: impl FnMut(Entry<A>) -> Result<bool, A::Error>,
) -> Result<Option<smol_str::SmolStr>, A::Error> {
    let mut skipped = None;
    let mut seen: smallvec::SmallVec<[smol_str::SmolStr; 8]> = Default::default();
    while let Some(key) = object.next_key_seed(Any(Key))? {
        if seen.contains(&key) {
            return Err(de::Error::custom(format_args!("`{key}` comes twice in one object")));
        }
        if each(Entry { context, object: &mut object, key: &key })? {
            seen.push(key);
        } else {
            skipped.get_or_insert(key);
        }
    }
    Ok(skipped)
}

struct Key;

impl Visitor<'_> for Key {
    type Value = smol_str::SmolStr;

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("a key")
    }

    fn visit_str<E>(self, key: &str) -> Result<Self::Value, E> {
        Ok(key.into())
    }
}

#[derive(Clone, Copy)]
struct Skip<'a, 'c> {
    context: &'a Context<'c>,
    depth: usize,
}

impl Skip<'_, '_> {
    fn deeper<E: de::Error>(self) -> Result<Self, E> {
        let deeper = Self { depth: self.depth + 1, ..self };
        if self.depth == DEEPEST {
            Err(self.context.refuse(too_many("levels of JSON nesting", DEEPEST)))
        } else {
            Ok(deeper)
        }
    }
}

macro_rules! skip_scalars {
    ($($visit:ident($($kind:ty)?)),+) => { $(fn $visit<E>(self $(, _: $kind)?) -> Result<(), E> { Ok(()) })+ };
}

impl<'de> Visitor<'de> for Skip<'_, '_> {
    type Value = ();

    skip_scalars!(visit_bool(bool), visit_i64(i64), visit_u64(u64), visit_f64(f64), visit_str(&str), visit_unit());

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut values: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while values.next_element_seed(Any(inner))?.is_some() {}
        Ok(())
    }

    fn visit_map<A: MapAccess<'de>>(self, mut object: A) -> Result<(), A::Error> {
        let inner = self.deeper()?;
        while object.next_entry_seed(Any(inner), Any(inner))?.is_some() {}
        Ok(())
    }
}

/// Reads the one object that `body` is. `advice` follows a fault of syntax.
pub fn document<T>(
    context: &Context,
    body: &Bytes,
    reader: impl for<'de> Visitor<'de, Value = T>,
    advice: fmt::Arguments,
) -> Result<T> {
    let body = as_utf8(body, &mut context.charge.borrow_mut())?;
    let mut parser = serde_json::Deserializer::from_slice(&body);
    parser.deserialize_map(reader).and_then(|value| parser.end().map(|()| value)).map_err(|cause| {
        context.refusal.take().unwrap_or_else(|| {
            let has_word = |word: &str| memchr::memmem::find(&body, word.as_bytes()).is_some();
            let is_bare_float = cause.is_syntax() && (has_word("NaN") || has_word("Infinity"));
            let hint = if is_bare_float { r#"; write "NaN" and "Infinity" in quotes"# } else { "" };
            let cause: String = cause.to_string().chars().take(300).collect();
            error!(Malformed, "the body is not a JSON Request: {cause}{hint}; {advice}")
        })
    })
}

impl<'de, A: MapAccess<'de>> Entry<'_, '_, A> {
    /// An array of objects, or null. `take` gets what `reader` makes of each.
    pub fn objects<V: Visitor<'de> + Copy>(
        self,
        reader: V,
        take: impl FnMut(V::Value) -> Result<()>,
    ) -> Result<(), A::Error> {
        self.object.next_value_seed(Any(Objects { context: self.context, key: self.key, reader, take }))
    }
}

struct Objects<'a, 'c, V, F> {
    context: &'a Context<'c>,
    key: &'a str,
    reader: V,
    take: F,
}

impl<'de, V: Visitor<'de> + Copy, F: FnMut(V::Value) -> Result<()>> Visitor<'de> for Objects<'_, '_, V, F> {
    type Value = ();

    fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "an array of objects in `{}`", self.key)
    }

    fn visit_unit<E>(self) -> Result<(), E> {
        Ok(())
    }

    fn visit_seq<A: SeqAccess<'de>>(mut self, mut objects: A) -> Result<(), A::Error> {
        while let Some(object) = objects.next_element_seed(Any(self.reader))? {
            (self.take)(object).map_err(|error| self.context.refuse(error))?;
        }
        Ok(())
    }
}
