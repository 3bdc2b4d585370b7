//! A streaming JSON reader on top of `jiter`. It builds no tree, and allocates only for a string that has escapes.

use std::{borrow::Cow, fmt};

pub use jiter::Peek;
use jiter::{Jiter, JiterError, JiterErrorType, JsonErrorType, LinePosition, NumberAny, NumberInt};
use memchr::{memchr_iter, memchr2};
use smallvec::SmallVec;

use crate::{
    base::{
        error::{Error, Result},
        tensor::{Buffer, DType},
    },
    codec::{budget::Charge, too_many},
};

/// This bounds the recursion into nested arrays and skipped values.
const MAX_DEPTH: usize = 32;

/// What one protocol accepts beyond strict JSON, and how it words a syntax error.
pub struct Dialect {
    /// Whether `NaN`, `Infinity` and `Inf` may come without quotes, as Python writes them.
    pub allows_bare_non_finite: bool,
    /// Whether a string without escapes may hold control characters, such as the line breaks that `base64` prints.
    pub allows_control_characters: bool,
    pub malformed: fn(SyntaxError) -> Error,
}

/// A place where the JSON is invalid, or does not have the form that the protocol expects.
pub struct SyntaxError {
    pub cause: String,
    pub byte: usize,
    line: LinePosition,
}

impl fmt::Display for SyntaxError {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{} at {}", self.cause, self.line)
    }
}

impl Dialect {
    #[cold]
    fn error(&self, json: &[u8], byte: usize, cause: String) -> Error {
        (self.malformed)(SyntaxError { cause, byte, line: LinePosition::find(json, byte) })
    }
}

/// A scalar that has been read, or the start of a container that has not.
#[derive(Clone, Copy)]
pub enum Value<'a> {
    Null,
    Bool(bool),
    Int(i64),
    /// An integer above `i64::MAX`. One that is above `u64::MAX` is a `Float`.
    Large(u64),
    Float(f64),
    Text(Text<'a>),
    Array,
    Object,
}

impl<'a> Value<'a> {
    pub fn text(self) -> Option<Text<'a>> {
        if let Self::Text(text) = self { Some(text) } else { None }
    }

    /// Returns a number that was written without a point or an exponent, if `T` can hold it.
    pub fn integer<T: TryFrom<i64> + TryFrom<u64>>(self) -> Option<T> {
        match self {
            Self::Int(value) => value.try_into().ok(),
            Self::Large(value) => value.try_into().ok(),
            _ => None,
        }
    }
}

/// A valid JSON string with its quotes. It is decoded on demand, so that a caller can charge for the memory first.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Text<'a>(&'a str);

impl<'a> Text<'a> {
    /// Returns what stands between the quotes, which is never shorter than the decoded string.
    pub fn raw(self) -> &'a str {
        &self.0[1..self.0.len() - 1]
    }

    pub fn has_escapes(self) -> bool {
        self.0.as_bytes().contains(&b'\\')
    }

    pub fn decode(self) -> Cow<'a, str> {
        if !self.has_escapes() {
            return self.raw().into();
        }
        Jiter::new(self.0.as_bytes()).next_str().expect("the reader has checked this string").to_owned().into()
    }
}

/// A cursor in one document. A clone reads on from the same place, independently.
#[derive(Clone)]
pub struct Reader<'a> {
    json: &'a str,
    dialect: &'static Dialect,
    parser: Jiter<'a>,
    /// The offset in `json` of the first byte that `parser` was given.
    parser_start: usize,
    /// The offset in `json` of the value that was read last.
    value_start: usize,
    /// The key of the field that is being read, which errors name.
    key: &'a str,
}

impl<'a> Reader<'a> {
    pub fn new(json: &'a str, dialect: &'static Dialect) -> Self {
        Self { json, dialect, parser: Jiter::new(json.as_bytes()), parser_start: 0, value_start: 0, key: "" }
    }

    pub fn from_bytes(json: &'a [u8], dialect: &'static Dialect) -> Result<Self> {
        let text =
            str::from_utf8(json).map_err(|cause| dialect.error(json, cause.valid_up_to(), "invalid UTF-8".into()));
        Ok(Self::new(text?, dialect))
    }

    fn position(&self) -> usize {
        self.parser_start + self.parser.current_index()
    }

    /// Steps over text that `jiter` refuses and the dialect allows. The parser keeps no state but its position.
    fn advance(&mut self, bytes: usize) {
        self.parser_start = self.position() + bytes;
        self.parser = Jiter::new(&self.json.as_bytes()[self.parser_start..]);
    }

    /// Returns the source text of the scalar that was read last, or the bracket that opens a container.
    pub fn last_value(&self) -> &'a str {
        &self.json[self.value_start..self.position().max(self.value_start + 1)]
    }

    /// Returns the key of the field that is being read, cut to fit in an error.
    pub fn key(&self) -> &'a str {
        &self.key[..self.key.floor_char_boundary(100)]
    }

    /// Makes the dialect's syntax error at the value that was read last.
    pub fn error(&self, cause: impl fmt::Display) -> Error {
        self.dialect.error(self.json.as_bytes(), self.value_start, cause.to_string())
    }

    /// Makes the error for when the value that was read last is valid JSON, but is not what its field takes.
    #[cold]
    pub fn unexpected(&self, expected: impl fmt::Display) -> Error {
        let found = match self.last_value() {
            "[" => "an array",
            "{" => "an object",
            scalar => &scalar[..scalar.floor_char_boundary(40)],
        };
        let field = if self.key.is_empty() { String::new() } else { format!(" in `{}`", self.key()) };
        self.error(format_args!("found {found}, expected {expected}{field}"))
    }

    #[cold]
    fn parser_error(&self, error: JiterError) -> Error {
        use JiterErrorType::JsonError;
        let cause = match error.error_type {
            JsonError(JsonErrorType::ExpectedSomeValue | JsonErrorType::ExpectedSomeIdent) => "expected a value".into(),
            JsonError(JsonErrorType::TrailingComma) => "expected a value after the comma".into(),
            JsonError(JsonErrorType::TrailingCharacters) => "trailing characters, expected nothing more".into(),
            other => other.to_string(),
        };
        self.dialect.error(self.json.as_bytes(), self.parser_start + error.index, cause)
    }

    /// Returns the first byte of the next value, which the methods that read a value take as `peek`.
    #[inline]
    pub fn peek(&mut self) -> Result<Peek> {
        self.parser.peek().map_err(|error| self.parser_error(error))
    }

    /// Fails if anything but white space follows.
    pub fn finish(&mut self) -> Result<()> {
        self.parser.finish().map_err(|error| self.parser_error(error))
    }

    /// Reads a scalar. At an array or an object it reads nothing, and says which it is.
    #[inline]
    pub fn value(&mut self, peek: Peek) -> Result<Value<'a>> {
        self.value_start = self.position();
        let value = match peek {
            Peek::Array => Ok(Value::Array),
            Peek::Object => Ok(Value::Object),
            Peek::Null => self.parser.known_null().map(|()| Value::Null),
            Peek::True | Peek::False => self.parser.known_bool(peek).map(Value::Bool),
            Peek::String => self.parser.known_bytes().map(drop).map(|()| Value::Text(Text(self.last_value()))),
            _ => self.parser.known_number(peek).map(|number| match number {
                NumberAny::Int(NumberInt::Int(value)) => Value::Int(value),
                NumberAny::Float(value) => Value::Float(value),
            }),
        };
        self.checked(value, peek)
    }

    /// Works as [`Self::value`] does, but gives every number as a `Float`. That is faster, and keeps the sign of `-0`.
    #[inline(always)]
    pub fn float_value(&mut self, peek: Peek) -> Result<Value<'a>> {
        if !peek.is_num() {
            return self.value(peek);
        }
        self.value_start = self.position();
        match self.parser.known_float(peek) {
            Ok(float) if float.is_finite() => Ok(Value::Float(float)),
            other => self.checked(other.map(Value::Float), peek),
        }
    }

    #[inline]
    fn checked(&mut self, value: Result<Value<'a>, JiterError>, peek: Peek) -> Result<Value<'a>> {
        match value {
            Ok(Value::Float(float)) if float.is_infinite() => Err(self.unexpected("a number that float64 can hold")),
            Ok(value) => Ok(value),
            Err(error) => self.unusual_value(error, peek),
        }
    }

    /// Reads the values that `jiter` refuses: integers beyond `i64`, and what the dialect adds to JSON.
    #[cold]
    fn unusual_value(&mut self, error: JiterError, peek: Peek) -> Result<Value<'a>> {
        let rest = &self.json[self.value_start..];
        if let Some(word) = ["NaN", "Infinity", "-Infinity", "Inf", "-Inf"].iter().find(|word| rest.starts_with(**word))
        {
            if !self.dialect.allows_bare_non_finite {
                return Err(self.error(r#"write "NaN" and "Infinity" in quotes"#));
            }
            self.advance(word.len());
            return Ok(Value::Float(word.parse().expect("Rust knows each of these words")));
        }
        if peek.is_num() && self.parser.known_number_bytes(peek).is_ok() {
            let digits = self.last_value();
            let float = || Value::Float(digits.parse().unwrap_or(f64::INFINITY));
            return self.checked(Ok(digits.parse().map_or_else(|_| float(), Value::Large)), peek);
        }
        if peek == Peek::String
            && self.dialect.allows_control_characters
            && let Some(length) = memchr2(b'"', b'\\', &rest.as_bytes()[1..])
            && rest.as_bytes()[1 + length] == b'"'
        {
            self.advance(length + 2);
            return Ok(Value::Text(Text(self.last_value())));
        }
        Err(self.parser_error(error))
    }

    /// Steps to an array's next element, or past its end. `is_first` says that the reader stands at the `[`.
    #[inline]
    pub fn next_element(&mut self, is_first: bool) -> Result<Option<Peek>> {
        let next = if is_first { self.parser.known_array() } else { self.parser.array_step() };
        next.map_err(|error| self.parser_error(error))
    }

    /// Reads an object's next key, or steps past its end. `is_first` says that the reader stands at the `{`.
    pub fn next_key(&mut self, is_first: bool) -> Result<Option<Text<'a>>> {
        let json = self.json;
        let key = if is_first { self.parser.next_object_bytes() } else { self.parser.next_key_bytes() };
        // The parser only lends the key, so it is found again in `json`, which lives longer.
        let key = key.map(|key| {
            let start = key?.as_ptr().addr() - json.as_ptr().addr();
            Some(Text(&json[start - 1..=start + key?.len()]))
        });
        key.map_err(|error| self.parser_error(error))
    }

    /// Reads a `null` if one comes next, and says whether it did.
    pub fn take_null(&mut self) -> Result<bool> {
        Ok(self.peek()? == Peek::Null && self.value(Peek::Null).map(|_| true)?)
    }

    /// Reads the next value as a `T`. `convert` returns `None` for a value that is not the `expected` one.
    pub fn scalar<T>(&mut self, expected: &str, convert: impl FnOnce(Value<'a>) -> Option<T>) -> Result<T> {
        let peek = self.peek()?;
        convert(self.value(peek)?).ok_or_else(|| self.unexpected(expected))
    }

    pub fn string(&mut self) -> Result<Cow<'a, str>> {
        self.scalar("a string", Value::text).map(Text::decode)
    }

    fn expect(&mut self, bracket: Peek, expected: impl fmt::Display) -> Result<()> {
        match self.peek()? {
            peek if peek == bracket => Ok(()),
            peek => self.value(peek).and_then(|_| Err(self.unexpected(expected))),
        }
    }

    /// Calls `read` at each element of an array. `read` must read that element.
    #[inline]
    pub fn array(
        &mut self,
        expected: impl fmt::Display,
        mut read: impl FnMut(&mut Self, Peek) -> Result<()>,
    ) -> Result<()> {
        self.expect(Peek::Array, expected)?;
        let mut is_first = true;
        while let Some(peek) = self.next_element(is_first)? {
            read(self, peek)?;
            is_first = false;
        }
        Ok(())
    }

    /// Calls `read` at each element of an array and of the arrays nested in it, in row-major order.
    pub fn flattened_array(&mut self, mut read: impl FnMut(&mut Self, Peek) -> Result<()>) -> Result<()> {
        self.expect(Peek::Array, "an array")?;
        let mut depth = 1_usize;
        let mut is_first = true;
        while depth > 0 {
            let next = self.next_element(is_first)?;
            is_first = next == Some(Peek::Array);
            match next {
                None => depth -= 1,
                Some(Peek::Array) => depth += 1,
                Some(peek) => read(self, peek)?,
            }
        }
        Ok(())
    }

    /// Calls `read` at the value of each key of an object. `read` must read that value.
    pub fn entries(&mut self, expected: &str, mut read: impl FnMut(&mut Self, Text<'a>) -> Result<()>) -> Result<()> {
        self.expect(Peek::Object, expected)?;
        let outer_key = self.key;
        let mut is_first = true;
        while let Some(key) = self.next_key(is_first)? {
            self.key = key.raw();
            read(self, key)?;
            is_first = false;
        }
        self.key = outer_key;
        Ok(())
    }

    /// Reads an object with a small, fixed set of fields, and returns the first key that is not one of them.
    ///
    /// `read` reads the value of a key that it knows and returns true, or reads nothing and returns false. Unknown keys
    /// are skipped, and a known key that comes twice is refused.
    pub fn fields(
        &mut self,
        expected: &str,
        mut read: impl FnMut(&mut Self, &str) -> Result<bool>,
    ) -> Result<Option<Cow<'a, str>>> {
        let mut seen = SmallVec::<[Cow<str>; 8]>::new();
        let mut unknown = None;
        self.entries(expected, |reader, key| {
            let key = key.decode();
            if seen.contains(&key) {
                reader.value_start = reader.position();
                return Err(reader.error(format_args!("`{key}` comes twice in one object")));
            }
            if read(reader, &key)? {
                seen.push(key);
                return Ok(());
            }
            unknown.get_or_insert(key);
            reader.skip()
        })?;
        Ok(unknown)
    }

    /// Checks the next value and passes over it.
    pub fn skip(&mut self) -> Result<()> {
        let peek = self.peek()?;
        self.skip_nested(peek, 0)
    }

    fn skip_nested(&mut self, peek: Peek, depth: usize) -> Result<()> {
        match peek {
            Peek::Array | Peek::Object if depth == MAX_DEPTH => Err(too_many("levels of JSON nesting", MAX_DEPTH)),
            Peek::Array => self.array("", |reader, peek| reader.skip_nested(peek, depth + 1)),
            Peek::Object => {
                self.entries("", |reader, _| reader.peek().and_then(|peek| reader.skip_nested(peek, depth + 1)))
            }
            _ if peek.is_num() && self.parser.known_number_bytes(peek).is_ok() => Ok(()),
            _ => self.value(peek).map(drop),
        }
    }

    /// Charges for and allocates a buffer that holds the array of numbers that comes next, so that it never grows.
    ///
    /// The array ends before the next `:` or `}`, so the number of commas up to there bounds its length.
    pub fn buffer_for_array(&self, dtype: DType, charge: &mut Charge) -> Result<Buffer> {
        let rest = &self.json.as_bytes()[self.position()..];
        let array = &rest[..memchr2(b':', b'}', rest).unwrap_or(rest.len())];
        let bytes = (memchr_iter(b',', array).count() + 1).min(array.len() / 2) * dtype.size();
        charge.add(bytes)?;
        Ok(Buffer::with_capacity(bytes))
    }
}
