//! Reads one map of a config.yml through typed getters.

use std::{fmt::Display, ops::RangeInclusive};

use crate::{
    base::{
        error::{Origin, Report, nearest},
        text::is_blank,
    },
    config::{
        settings::parse_switch,
        yaml::{Document, Node, Value},
    },
};

/// One map of a config. Each getter returns `None` for an unset or empty key, and for a wrong one, which it reports.
pub struct Section<'a> {
    /// The maps to look in. The first that has a key gives its value.
    layers: Vec<(&'a Document, &'a Node)>,
    asked: Vec<&'static str>,
}

impl<'a> Section<'a> {
    pub fn new(layers: impl IntoIterator<Item = (&'a Document, &'a Node)>, what: &str, report: &mut Report) -> Self {
        let layers: Vec<_> = layers.into_iter().collect();
        for (document, node) in layers.iter().filter(|layer| !matches!(layer.1.value, Value::Map(_) | Value::Null)) {
            let advice = "write `key: value` lines, with a space after each colon, indented below it";
            report.error(&document.origin(node), format!("{what} must be a map; {advice}"));
        }
        Self { layers, asked: Vec::new() }
    }

    fn find(&self, key: &str) -> Option<(&'a Document, &'a Node)> {
        let set = |&(document, node): &(&'a Document, &'a Node)| Some((document, node.get(key)?));
        self.layers.iter().filter_map(set).find(|(_, node)| !matches!(node.value, Value::Null))
    }

    /// Returns the place of the key's value, or of the section if the key is not set.
    pub fn at(&self, key: &str) -> Origin {
        self.find(key).or(self.layers.last().copied()).map(|(document, node)| document.origin(node)).unwrap_or_default()
    }

    pub fn has(&self, key: &str) -> bool {
        self.find(key).is_some()
    }

    pub fn section(&mut self, key: &'static str, report: &mut Report) -> Self {
        self.asked.push(key);
        Self::new(self.find(key), &format!("`{key}`"), report)
    }

    /// Returns the entries of every layer. If a layer repeats a key, only its last entry is kept.
    pub fn entries(&self, report: &mut Report) -> Vec<(&'a str, Origin, (&'a Document, &'a Node))> {
        let mut all: Vec<(&str, Origin, _)> = Vec::new();
        for &(document, map) in &self.layers {
            let start = all.len();
            for (key, node) in map.entries() {
                let name = key.text().unwrap_or("");
                let origin = document.origin(key);
                if let Some(earlier) = all[start..].iter().position(|entry| entry.0 == name) {
                    let (_, at, _) = all.remove(start + earlier);
                    // An entry that came from a `<<` merge is meant to be overridden, so it gets no notice.
                    if !map.is_merged(name) {
                        report.notice(&at, format!("`{name}` has no effect here: it is set again below"));
                    }
                }
                all.push((name, origin, (document, node)));
            }
        }
        all
    }

    /// Parses the value of `key`. If that fails, it reports that the value "must be `wanted`".
    pub fn read<T>(
        &mut self,
        key: &'static str,
        wanted: impl Display,
        report: &mut Report,
        parse: impl Fn(&Node) -> Option<T>,
    ) -> Option<T> {
        self.asked.push(key);
        let (document, node) = self.find(key)?;
        let parsed = parse(node);
        if parsed.is_none() {
            report.error(&document.origin(node), format!("`{key}` must be {wanted}"));
        }
        parsed
    }

    /// Reads a string. An empty one counts as not set.
    pub fn text(&mut self, key: &'static str, report: &mut Report) -> Option<String> {
        self.read(key, "a string", report, |node| word(node).map(String::from)).filter(|text| !text.is_empty())
    }

    pub fn choice(&mut self, key: &'static str, words: &[&'static str], report: &mut Report) -> Option<&'static str> {
        let find = |node: &Node| {
            words.iter().copied().find(|known| word(node).is_some_and(|own| known.eq_ignore_ascii_case(own)))
        };
        self.read(key, format_args!("one of {}", words.join(", ")), report, find)
    }

    /// Reads a switch, which is off unless it is set.
    pub fn is_on(&mut self, key: &'static str, report: &mut Report) -> bool {
        self.read(key, "true or false", report, |node| parse_switch(word(node)?)).unwrap_or(false)
    }

    pub fn whole(&mut self, key: &'static str, range: RangeInclusive<i64>, report: &mut Report) -> Option<i64> {
        let wanted = format!("a whole number from {} to {}", range.start(), range.end());
        self.read(key, wanted, report, |node| node.integer().filter(|number| range.contains(number)))
    }

    /// Reads a time in `unit`. A time of 0 or less counts as not set.
    pub fn time(&mut self, key: &'static str, unit: &str, report: &mut Report) -> Option<f64> {
        let wanted = format_args!("a number of {unit}, or -1 for none");
        self.read(key, wanted, report, |node| node.number().filter(|time| *time < 1e9)).filter(|&time| time > 0.0)
    }

    /// Reads a list of strings. A single string counts as a list of one.
    pub fn list(&mut self, key: &'static str, report: &mut Report) -> Option<Vec<String>> {
        self.read(key, r#"a list of strings, such as ["a", "b"]"#, report, |node| match &node.value {
            Value::List(items) => items.iter().map(|item| word(item).map(String::from)).collect(),
            _ => Some(word(node).into_iter().filter(|text| !text.is_empty()).map(String::from).collect())
                .filter(|_| node.text().is_some()),
        })
    }

    pub fn inert(&mut self, keys: &[&'static str], reason: &str, report: &mut Report) {
        self.asked.extend(keys);
        for key in keys.iter().filter(|key| self.has(key)) {
            report.notice(&self.at(key), format!("`{key}` has no effect: {reason}"));
        }
    }

    /// Gives a notice for each key that nothing asked for. It is no error, because Paddle ignores unknown keys.
    pub fn finish(self, report: &mut Report) {
        for (key, origin, _) in self.entries(report).into_iter().filter(|entry| !self.asked.contains(&entry.0)) {
            let meant = nearest(key, &self.asked).unwrap_or(&"");
            let notice = format!("`{key}` has no effect: there is no such key at this level; the nearest is `{meant}`");
            report.notice(&origin, notice);
        }
    }
}

fn word(node: &Node) -> Option<&str> {
    node.text().map(|text| text.trim_matches(is_blank))
}
