//! Represents whole numbers in terms of the number of rows, and of symbols that do not depend on it.
//!
//! A symbol stands for a number that depends only on the inner dimensions and the shared inputs. Requests merge only if
//! they agree on both, so a symbol has the same value in a merged run as when each request runs alone.

use std::{
    cell::{Cell, RefCell},
    collections::{HashMap, HashSet},
};

use smallvec::SmallVec;

/// The most symbols in a product, and the most members of a broadcast. It bounds the work for each node.
const MOST_SYMBOLS: usize = 12;

/// The known sign of a number, ordered from the least information to the most.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub enum Sign {
    Any,
    NotNegative,
    Positive,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
struct Symbol {
    id: u32,
    sign: Sign,
}

/// A constant, times some symbols, times the number of rows if it `has_rows`.
#[derive(Clone, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub struct Size {
    factor: i64,
    pub has_rows: bool,
    /// The symbols, sorted so that equal products compare equal.
    symbols: SmallVec<[Symbol; 2]>,
}

impl From<i64> for Size {
    fn from(factor: i64) -> Self {
        Self { factor, has_rows: false, symbols: SmallVec::new() }
    }
}

impl From<Symbol> for Size {
    fn from(symbol: Symbol) -> Self {
        Self { factor: 1, has_rows: false, symbols: [symbol].into_iter().collect() }
    }
}

impl Size {
    /// Returns the number of rows, which is at least 1.
    pub fn rows() -> Self {
        Self { has_rows: true, ..1.into() }
    }

    pub fn constant(&self) -> Option<i64> {
        (!self.has_rows && self.symbols.is_empty()).then_some(self.factor)
    }

    pub fn is(&self, number: i64) -> bool {
        self.constant() == Some(number)
    }

    /// Returns the size as a constant, if it is one once the rows are replaced by `fixed_rows`.
    pub fn resolved(&self, fixed_rows: Option<i64>) -> Option<i64> {
        self.per_row().constant()?.checked_mul(if self.has_rows { fixed_rows? } else { 1 })
    }

    /// Returns whether the size stays within 32 bits, as the real sizes of tensors do.
    pub fn is_narrow(&self) -> bool {
        self.factor.unsigned_abs() < if self.constant().is_some() { 1 << 31 } else { 1 << 24 }
    }

    /// Returns the size for a batch of one row.
    pub fn per_row(&self) -> Self {
        Self { has_rows: false, ..self.clone() }
    }

    pub fn sign(&self) -> Sign {
        match self.factor {
            ..0 => Sign::Any,
            0 => Sign::NotNegative,
            1.. => self.symbols.iter().map(|symbol| symbol.sign).min().unwrap_or(Sign::Positive),
        }
    }

    /// Returns the product, or `None` if it would have the rows twice or is too large to track.
    pub fn times(&self, other: &Self) -> Option<Self> {
        if self.factor == 0 || other.factor == 0 {
            return Some(0.into());
        }
        let mut symbols: SmallVec<[Symbol; 2]> = self.symbols.iter().chain(&other.symbols).copied().collect();
        symbols.sort_unstable();
        let factor = self.factor.checked_mul(other.factor)?;
        let is_too_much = (self.has_rows && other.has_rows) || symbols.len() > MOST_SYMBOLS;
        (!is_too_much).then_some(Self { factor, has_rows: self.has_rows || other.has_rows, symbols })
    }

    pub fn product<'a>(sizes: impl IntoIterator<Item = &'a Self>) -> Option<Self> {
        sizes.into_iter().try_fold(Self::from(1), |product, size| product.times(size))
    }
}

/// The table of the symbols of one analysis.
#[derive(Default)]
pub struct Symbols {
    count: Cell<u32>,
    defined: RefCell<HashMap<(&'static str, Vec<Size>), Size>>,
    /// For each symbol that is a broadcast, the sizes that it joins, sorted.
    members: RefCell<HashMap<Size, Vec<Size>>>,
    /// The symbols that an engine may replace by a constant, because the file declares one for them.
    doubted: RefCell<HashSet<u32>>,
}

impl Symbols {
    /// Returns a new symbol, which is not known to equal any other.
    pub fn fresh(&self, sign: Sign) -> Size {
        Symbol { id: self.count.replace(self.count.get() + 1), sign }.into()
    }

    pub fn doubt(&self, size: &Size) {
        self.doubted.borrow_mut().extend(size.symbols.iter().map(|symbol| symbol.id));
    }

    pub fn is_doubted(&self, size: &Size) -> bool {
        size.symbols.iter().any(|symbol| self.doubted.borrow().contains(&symbol.id))
    }

    /// Runs `work` and marks every symbol that it makes as doubted. Use it when an operand has a doubted size.
    pub fn doubting<T>(&self, work: impl FnOnce() -> T) -> T {
        let first = self.count.get();
        let result = work();
        self.doubted.borrow_mut().extend(first..self.count.get());
        result
    }

    /// Returns what a `Shape` node gives for a dimension. A doubted one gets a new symbol, since the engine may give
    /// the declared size instead of the real one.
    pub fn as_read(&self, size: &Size) -> Size {
        match self.is_doubted(size) {
            true => Size { has_rows: size.has_rows, ..self.fresh(size.sign()) },
            false => size.clone(),
        }
    }

    /// Returns the symbol for `function` of these arguments, which have no rows. Equal calls get the same symbol.
    pub fn defined(&self, function: &'static str, arguments: Vec<Size>, sign: Sign) -> Size {
        self.defined.borrow_mut().entry((function, arguments)).or_insert_with(|| self.fresh(sign)).clone()
    }

    /// Returns the sum, or `None` if it depends on the rows without being a multiple of them.
    pub fn sum(&self, a: &Size, b: &Size) -> Option<Size> {
        if a.is(0) || b.is(0) {
            return Some(if a.is(0) { b } else { a }.clone());
        }
        if (a.has_rows, &a.symbols) == (b.has_rows, &b.symbols)
            && let Some(factor) = a.factor.checked_add(b.factor)
        {
            return Some(if factor == 0 { 0.into() } else { Size { factor, ..a.clone() } });
        }
        let sign = if a.sign().min(b.sign()) == Sign::Any { Sign::Any } else { a.sign().max(b.sign()) };
        (!a.has_rows && !b.has_rows).then(|| self.defined("sum", vec![a.min(b).clone(), a.max(b).clone()], sign))
    }

    /// Returns the size that two dimensions without rows broadcast to.
    pub fn broadcast(&self, a: &Size, b: &Size) -> Size {
        // A constant other than 1 is the result, since the other size must be the same or 1.
        if a == b || b.is(1) || a.constant().is_some_and(|size| size != 1) {
            return a.clone();
        }
        if a.is(1) || b.constant().is_some() {
            return b.clone();
        }
        let mut members = [self.members_of(a), self.members_of(b)].concat();
        members.sort_unstable();
        members.dedup();
        let sign = a.sign().min(b.sign());
        if members.len() > MOST_SYMBOLS {
            return self.fresh(sign);
        }
        let joined = self.defined("broadcast", members.clone(), sign);
        self.members.borrow_mut().insert(joined.clone(), members);
        joined
    }

    fn members_of(&self, size: &Size) -> Vec<Size> {
        self.members.borrow().get(size).cloned().unwrap_or_else(|| vec![size.clone()])
    }

    /// Returns `a` divided by `b`, if that is a whole number whatever the symbols and the rows are.
    pub fn quotient(&self, a: &Size, b: &Size) -> Option<Size> {
        if a.factor.checked_rem(b.factor)? != 0 || (b.has_rows && !a.has_rows) {
            return None;
        }
        let mut left = a.symbols.clone();
        let mut unmatched = Vec::new();
        for symbol in &b.symbols {
            match left.iter().position(|each| each == symbol) {
                Some(place) => _ = left.remove(place),
                None => unmatched.push(Size::from(*symbol)),
            }
        }
        let mut quotient = Size { has_rows: a.has_rows && !b.has_rows, ..(a.factor / b.factor).into() };
        // A broadcast size is a multiple of each size that it joins, since each of those equals it or is 1.
        for divisor in unmatched {
            let parts = self.members_of(&divisor);
            let joins_all = |whole: &Symbol| parts.iter().all(|part| self.members_of(&(*whole).into()).contains(part));
            let whole = left.remove(left.iter().position(joins_all)?);
            quotient = quotient.times(&self.defined("quotient", vec![whole.into(), divisor], whole.sign))?;
        }
        quotient.times(&Size { symbols: left, ..1.into() })
    }
}

#[cfg(test)]
impl std::fmt::Display for Size {
    /// Writes `2N` for twice the rows, and a `?` for each symbol.
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let factor =
            if self.factor == 1 && self.constant().is_none() { String::new() } else { self.factor.to_string() };
        write!(f, "{factor}{}{}", if self.has_rows { "N" } else { "" }, "?".repeat(self.symbols.len()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn broadcasts_of_the_same_sizes_are_equal_in_any_order_and_divide_by_each() {
        let symbols = Symbols::default();
        let [a, b, c] = [(); 3].map(|()| symbols.fresh(Sign::Positive));
        let both = symbols.broadcast(&a, &b);
        assert_eq!(both, symbols.broadcast(&symbols.broadcast(&b, &a), &b));
        assert!(symbols.quotient(&both, &a).is_some());
        assert_eq!([symbols.quotient(&both, &c), symbols.quotient(&a, &both)], [None, None]);
    }

    #[test]
    fn only_exact_multiples_of_the_rows_are_followed() {
        let symbols = Symbols::default();
        let six_each = Size::rows().times(&6.into()).unwrap();
        assert_eq!(symbols.quotient(&six_each, &Size::rows()), Some(6.into()));
        assert_eq!(symbols.quotient(&six_each, &4.into()), None);
        assert_eq!(symbols.quotient(&six_each, &0.into()), None);
        assert_eq!(symbols.sum(&six_each, &1.into()), None);
        assert_eq!(six_each.times(&Size::rows()), None);
    }
}
