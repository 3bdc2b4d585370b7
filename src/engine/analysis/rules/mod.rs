//! Lists what each known operator does to the rows. An operator that is not listed gives an unknown result.

mod arithmetic;
mod attention;
mod classical;
mod constants;
mod control;
mod elementwise;
mod indexing;
mod matrices;
mod recurrent;
mod reductions;
mod reshaping;
mod slicing;
mod spatial;

use std::{collections::HashMap, ops::RangeInclusive, sync::LazyLock};

use super::{
    onnx::Graph,
    step::{Outcome, Step},
    value::{Known, Value},
};

/// A callback that follows the rows through a subgraph of the node, given the subgraph's inputs.
pub type Enter<'a> = &'a dyn Fn(&Graph, Vec<Value>) -> Outcome<Vec<Known>>;

#[derive(Clone, Copy)]
pub enum Rule {
    /// The rule of an operator whose outputs follow from its inputs alone.
    Pure(fn(&Step) -> Outcome),
    /// The rule of an operator that draws random numbers in some uses. The rule must refuse those uses.
    Random(fn(&Step) -> Outcome),
    /// The rule of an operator with subgraphs.
    Nested(fn(&Step, Enter) -> Outcome<Vec<Known>>),
}

pub const ONNX: &str = "ai.onnx";
pub const ML: &str = "ai.onnx.ml";
pub const MICROSOFT: &str = "com.microsoft";

/// The operator sets that the rules were written against. A later one may change what an operator means.
const VERSIONS: [(&str, RangeInclusive<i64>); 3] = [(ONNX, 7..=29), (ML, 1..=5), (MICROSOFT, 1..=1)];

/// Each entry has a domain, the names of its operators that share a rule, and that rule.
pub type Table = &'static [(&'static str, &'static str, Rule)];

const TABLES: [Table; 12] = [
    attention::RULES,
    classical::RULES,
    constants::RULES,
    control::RULES,
    elementwise::RULES,
    indexing::RULES,
    matrices::RULES,
    recurrent::RULES,
    reductions::RULES,
    reshaping::RULES,
    slicing::RULES,
    spatial::RULES,
];

static RULES: LazyLock<HashMap<(&str, &str), Rule>> = LazyLock::new(|| {
    let entries = TABLES.into_iter().flatten();
    entries
        .flat_map(|&(domain, names, rule)| names.split_whitespace().map(move |name| ((domain, name), rule)))
        .collect()
});

pub fn canonical(domain: &str) -> &str {
    if domain.is_empty() { ONNX } else { domain }
}

/// Returns whether engines have operators of their own in this domain.
pub fn is_built_in(domain: &str) -> bool {
    VERSIONS.iter().any(|entry| entry.0 == canonical(domain))
}

pub fn find(domain: &str, operator: &str, version: i64) -> Option<Rule> {
    let domain = canonical(domain);
    let is_known = VERSIONS.iter().any(|(own, versions)| *own == domain && versions.contains(&version));
    RULES.get(&(domain, operator)).copied().filter(|_| is_known)
}
