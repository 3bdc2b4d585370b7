//! Parses arguments and flag-file lines in gflags syntax into settings. It does no I/O.

use super::{
    spelled,
    table::{self, Flag, Type},
    triton,
};
use crate::{
    base::{
        error::{Origin, Report, list, nearest, quote},
        text::{self, is_blank},
    },
    config::prototxt,
};

pub struct Word {
    pub text: String,
    pub origin: Origin,
}

pub enum Item {
    /// A known flag, with its values checked against its type and normalised.
    Set {
        flag: Flag,
        values: Vec<String>,
        origin: Origin,
    },
    Unknown {
        name: String,
        origin: Origin,
    },
    /// A word that is neither a flag nor a flag's value.
    Operand(Word),
}

/// Splits a flag file into words. A value runs to the end of its line, or to a `#` after white space.
pub fn split_file(file: &str, content: &str, report: &mut Report) -> Vec<Word> {
    let mut words = Vec::new();
    for (number, whole) in content.lines().enumerate() {
        let line = whole.trim_matches(is_blank);
        if line.is_empty() || line.starts_with('#') {
            continue;
        }
        let column = whole.chars().take_while(|&c| is_blank(c)).count() + 1;
        let origin = Origin::Line { file: file.into(), line: number + 1, column, text: whole.into() };
        let (name, rest) = line.split_at(line.find(|c| c == '=' || is_blank(c)).unwrap_or(line.len()));
        let texts = match rest.trim_start_matches(is_blank).strip_prefix('=') {
            _ if !is_flag(name) => vec![value_of(line).to_owned()],
            Some(value) if !takes_list(name) => vec![format!("{name}={}", value_of(value))],
            value => {
                let value = value.unwrap_or(rest);
                let quoted = value.trim_start_matches(is_blank).starts_with(['"', '\'']);
                let values = value_of(value).split(|c| takes_list(name) && !quoted && is_blank(c));
                [name].into_iter().chain(values.filter(|value| !value.is_empty())).map(String::from).collect()
            }
        };
        if texts.iter().any(|text| text.contains(char::REPLACEMENT_CHARACTER)) {
            report.error(&origin, text::NOT_UTF8);
        }
        words.extend(texts.into_iter().map(|text| Word { text, origin: origin.clone() }));
    }
    words
}

/// Returns `raw` without its quotes, and without a comment after it.
fn value_of(raw: &str) -> &str {
    let without_comment = |text| {
        let comment = str::match_indices(text, '#').find(|(at, _)| text[..*at].ends_with(is_blank));
        text[..comment.map_or(text.len(), |(at, _)| at)].trim_matches(is_blank)
    };
    let quoted =
        ['"', '\''].into_iter().find_map(|mark| raw.trim_start_matches(is_blank).strip_prefix(mark)?.split_once(mark));
    match quoted {
        Some((inside, after)) if without_comment(after).is_empty() => inside,
        _ => without_comment(raw),
    }
}

/// Returns whether `word` is a flag. A dash followed by a digit is a negative number instead.
fn is_flag(word: &str) -> bool {
    word.strip_prefix('-').is_some_and(|rest| rest.starts_with(|c: char| !c.is_ascii_digit()))
}

fn bare(name: &str) -> String {
    name.trim_start_matches('-').replace('-', "_")
}

/// Expands `name` if it is a prefix of exactly one of Triton's flags, and is not a flag itself.
fn unabbreviated(name: String) -> String {
    match triton::completions(&name)[..] {
        [whole] if table::find(&name).is_none() => whole.into(),
        _ => name,
    }
}

fn takes_list(name: &str) -> bool {
    table::find(&bare(name)).is_some_and(|flag| matches!(flag.kind, Type::List(_)))
}

pub fn parse(words: Vec<Word>, report: &mut Report) -> Vec<Item> {
    let mut items = Vec::new();
    let mut words = words.into_iter().peekable();
    while let Some(word) = words.next() {
        if word.text == "--" {
            items.extend(words.by_ref().map(Item::Operand));
            break;
        }
        if !is_flag(&word.text) {
            items.push(Item::Operand(word));
            continue;
        }
        let Word { text, origin } = word;
        let (name, attached) = text.split_once('=').map_or((&*text, None), |(name, value)| (name, Some(value)));
        // Triton has no flag files, so its abbreviations are expanded only on the command line.
        let name = if origin == Origin::CommandLine { unabbreviated(bare(name)) } else { bare(name) };
        let mut next_value = || words.next_if(|word| !is_flag(&word.text)).map(|word| word.text);
        let mut values: Vec<String> = attached.map(String::from).into_iter().collect();

        let is_switch = |flag: &Flag| matches!(flag.kind, Type::Bool | Type::TritonBool);
        let negated = name.strip_prefix("no").and_then(table::find).filter(is_switch);
        let flag = match (table::find(&name), negated) {
            (Some(flag), _) => flag,
            (None, Some(flag)) if attached.is_none() => {
                values.push("false".into());
                flag
            }
            _ => {
                if attached.is_none() {
                    next_value();
                }
                items.push(Item::Unknown { name, origin });
                continue;
            }
        };
        match flag.kind {
            Type::List(_) => values.extend(std::iter::from_fn(next_value)),
            _ if !values.is_empty() => {}
            Type::Bool => values.push("true".into()),
            Type::TritonBool => {
                let value = words.next_if(|word| plain_form(Type::TritonBool, &word.text).is_some());
                values.push(value.map_or("true".into(), |word| word.text));
            }
            _ => values.extend(next_value()),
        }
        let name = spelled(&name);
        if values.is_empty() {
            report.error(&origin, format!("--{name} needs a value; write --{name}=VALUE"));
            continue;
        }
        match values.iter().map(|value| plain_form(flag.kind, value).ok_or(value)).collect() {
            Ok(values) => items.push(Item::Set { flag, values, origin }),
            Err(value) => {
                report.error(&origin, format!("--{name} takes {}, not {}", expected(flag.kind), quote(value)))
            }
        }
    }
    items
}

pub fn explain_unknown(name: &str) -> String {
    if prototxt::has_field("EngineDesc", name) {
        return format!("unknown flag --{name}; `{name}` is a field of the model_toolkit file");
    }
    if let Some((flag, value)) = name.split_once(' ').filter(|(flag, _)| table::find(flag).is_some()) {
        return format!("unknown flag --{name}; as one argument, write --{flag}={}", value.trim());
    }
    let completions = triton::completions(name);
    if !completions.is_empty() {
        let whole = list(completions.iter().map(|whole| format!("--{}", whole.replace('_', "-"))));
        return format!("unknown flag --{name}; it is the start of {whole}, so write the whole name");
    }
    let known = table::all().map(|flag| flag.name).chain(table::ALIASES.map(|alias| alias.0));
    format!("unknown flag --{name}; the nearest is --{}", spelled(nearest(name, known).unwrap_or_default()))
}

fn plain_form(kind: Type, value: &str) -> Option<String> {
    let lower = value.to_lowercase();
    match kind {
        Type::Text => Some(value.into()),
        Type::List(each) => plain_form(*each, value),
        Type::Choice(words) => words.contains(&&*lower).then_some(lower),
        Type::Bool | Type::TritonBool => match &*lower {
            "true" | "t" | "yes" | "y" | "1" | "on" => Some("true".into()),
            "false" | "f" | "no" | "n" | "0" | "off" => Some("false".into()),
            _ => None,
        },
        Type::Int(least, most) => {
            let number = lower.strip_prefix("0x").map_or(lower.parse(), |hex| i64::from_str_radix(hex, 16));
            number.ok().filter(|number| (least..=most).contains(number)).map(|number| number.to_string())
        }
    }
}

fn expected(kind: Type) -> String {
    match kind {
        Type::Text => "text".into(),
        Type::List(each) => expected(*each),
        Type::Choice(words) => format!("one of {}", words.join(", ")),
        Type::Bool | Type::TritonBool => "true or false".into(),
        Type::Int(i64::MIN, _) => "a whole number".into(),
        Type::Int(least, i64::MAX) => format!("a whole number of {least} or more"),
        Type::Int(least, most) => format!("a whole number from {least} to {most}"),
    }
}
