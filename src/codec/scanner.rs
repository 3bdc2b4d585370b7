//! One quick pass over the JSON that clients usually send.
//!
//! Each function gives `None` at anything else, whether or not that is an error: an escape, a null, an unknown key.
//! The request then goes to its full reader, which alone refuses and explains.

use crate::base::tensor::DType;

/// What is read of a body is charged only afterwards, so larger ones are not scanned.
pub const LARGEST: usize = 256 << 10;
const POWERS: [f64; 23] = [
    1e0, 1e1, 1e2, 1e3, 1e4, 1e5, 1e6, 1e7, 1e8, 1e9, 1e10, 1e11, 1e12, 1e13, 1e14, 1e15, 1e16, 1e17, 1e18, 1e19, 1e20,
    1e21, 1e22,
];

pub struct Scanner<'a> {
    text: &'a str,
    at: usize,
}

impl<'a> Scanner<'a> {
    /// `read` must take all of `json`.
    pub fn whole<T>(json: &'a [u8], read: impl FnOnce(&mut Self) -> Option<T>) -> Option<T> {
        let mut scanner = Self { text: str::from_utf8(Some(json).filter(|json| json.len() <= LARGEST)?).ok()?, at: 0 };
        read(&mut scanner).filter(|_| scanner.peek() == 0 && scanner.at == json.len())
    }

    /// 0 past the end.
    fn byte(&self) -> u8 {
        self.text.as_bytes().get(self.at).copied().unwrap_or(0)
    }

    pub fn peek(&mut self) -> u8 {
        while matches!(self.byte(), b' ' | b'\n' | b'\r' | b'\t') {
            self.at += 1;
        }
        self.byte()
    }

    fn takes(&mut self, byte: u8) -> bool {
        let is_there = self.peek() == byte;
        self.at += usize::from(is_there);
        is_there
    }

    fn items(&mut self, [open, close]: [u8; 2], each: &mut dyn FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.takes(open).then_some(())?;
        if self.takes(close) {
            return Some(());
        }
        loop {
            each(self)?;
            if !self.takes(b',') {
                return self.takes(close).then_some(());
            }
        }
    }

    pub fn array(&mut self, mut each: impl FnMut(&mut Self) -> Option<()>) -> Option<()> {
        self.items(*b"[]", &mut each)
    }

    /// `each` gets a key and reads its value. It must see to it that no key comes twice, where that matters.
    pub fn object(&mut self, mut each: impl FnMut(&mut Self, &'a str) -> Option<()>) -> Option<()> {
        self.items(*b"{}", &mut |scanner| {
            let key = scanner.key()?;
            each(scanner, key)
        })
    }

    fn key(&mut self) -> Option<&'a str> {
        self.text().filter(|_| self.takes(b':'))
    }

    #[inline(never)]
    pub fn text(&mut self) -> Option<&'a str> {
        self.takes(b'"').then_some(())?;
        let rest = self.text.get(self.at..)?;
        let length = rest.bytes().position(|byte| byte == b'"' || byte == b'\\' || byte < b' ')?;
        self.at += length + 1;
        rest.get(..length).filter(|_| rest.as_bytes()[length] == b'"')
    }

    pub fn boolean(&mut self) -> Option<bool> {
        let word = if self.peek() == b't' { "true" } else { "false" };
        self.text.get(self.at..)?.starts_with(word).then(|| self.at += word.len()).map(|()| word == "true")
    }

    /// Adds one or more digits to `number`, which wraps after 19, and returns how many there were.
    fn digits(&mut self, number: &mut u64) -> Option<usize> {
        let start = self.at;
        while let digit @ 0..10 = self.byte().wrapping_sub(b'0') {
            *number = number.wrapping_mul(10).wrapping_add(digit.into());
            self.at = self.at + 1;
        }
        Some(self.at - start).filter(|&count| count > 0)
    }

    /// Whether a number is negative, its digits before any point, and their count.
    fn start(&mut self) -> Option<(bool, u64, usize)> {
        let is_negative = self.takes(b'-');
        let first = self.byte();
        let mut number = 0;
        let count = self.digits(&mut number).filter(|&count| count == 1 || first != b'0')?;
        Some((is_negative, number, count))
    }

    /// A point or an exponent after it fails whatever is read next.
    #[inline(never)]
    pub fn integer(&mut self) -> Option<i64> {
        let (is_negative, number, count) = self.start()?;
        (count < 19 && (number > 0 || !is_negative)).then(|| number as i64 * if is_negative { -1 } else { 1 })
    }

    /// Rounded correctly. It is not one that lies halfway between two FP32 values, so narrowing it is correct too.
    fn float(&mut self) -> Option<f64> {
        self.peek();
        let start = self.at;
        let (is_negative, mut number, count) = self.start()?;
        let mut places = 0;
        if self.byte() == b'.' {
            self.at += 1;
            places = self.digits(&mut number)?;
        }
        let has_exponent = self.byte() | 0x20 == b'e';
        if has_exponent {
            self.at += 1;
            self.at += usize::from(matches!(self.byte(), b'+' | b'-'));
            self.digits(&mut 0)?;
        }
        // Both numbers are exact, so the division is the only rounding.
        let value = match POWERS.get(places).filter(|_| !has_exponent && count + places <= 19 && number < 1 << 53) {
            Some(power) => (number as f64 / power).copysign(if is_negative { -1.0 } else { 1.0 }),
            None => self.text[start..self.at].parse().ok()?,
        };
        const HALF: u64 = 1 << 28;
        let is_usual = value == 0.0 && number == 0 || (value as f32).is_normal();
        (is_usual && value.to_bits() % (2 * HALF) != HALF).then_some(value)
    }

    /// Appends the elements of an array, in which others may be nested `depth` deep.
    pub fn elements(&mut self, dtype: DType, depth: usize, out: &mut Vec<u8>) -> Option<()> {
        self.array(|scanner| {
            match dtype {
                _ if scanner.peek() == b'[' => scanner.elements(dtype, depth.checked_sub(1)?, out)?,
                DType::F32 => out.extend_from_slice(&(scanner.float()? as f32).to_le_bytes()),
                DType::F64 => out.extend_from_slice(&scanner.float()?.to_le_bytes()),
                DType::I64 => out.extend_from_slice(&scanner.integer()?.to_le_bytes()),
                DType::I32 => out.extend_from_slice(&i32::try_from(scanner.integer()?).ok()?.to_le_bytes()),
                _ => return None,
            }
            Some(())
        })
    }

    /// Enough for the usual array, without a count.
    pub fn room(&self) -> Vec<u8> {
        Vec::with_capacity((self.text.len() - self.at).min(1024))
    }
}

/// Fills a place that must still be empty.
pub fn once<T>(place: &mut Option<T>, value: Option<T>) -> Option<()> {
    place.replace(value?).is_none().then_some(())
}
