//! Finds the position of each field in a text-format file. The real parser keeps none, and stops at its first error.
//!
//! The outline never fails and never gives values: it only lets messages point at a line.

use std::{iter::Peekable, vec::IntoIter};

use crate::base::text::is_blank;

const DEEPEST: usize = 16;

/// One value of a field; a list makes an entry for each of its elements.
#[derive(Debug, Default)]
pub struct Entry {
    pub name: String,
    pub offset: usize,
    pub children: Vec<Entry>,
}

pub struct Outline {
    /// The text, with unusual spaces outside strings made plain, and a colon before each list.
    pub text: String,
    pub root: Entry,
    /// The offsets of the strings that held bytes that were not UTF-8.
    pub damaged: Vec<usize>,
}

#[derive(PartialEq)]
enum Token {
    Word(String),
    Quoted,
    Mark(char),
}

type Tokens = Peekable<IntoIter<(usize, Token)>>;

pub fn outline(raw: &str) -> Outline {
    let mut text = String::new();
    let mut tokens = Vec::new();
    let mut damaged = Vec::new();
    let in_word = |c: char| c.is_alphanumeric() || "_.+-".contains(c);
    let mut chars = raw.chars().peekable();
    while let Some(c) = chars.next() {
        let start = text.len();
        text.push(if c != '\n' && is_blank(c) { ' ' } else { c });
        match c {
            '#' => text.extend(std::iter::from_fn(|| chars.next_if(|&c| c != '\n'))),
            '"' | '\'' => {
                while let Some(inner) = chars.next_if(|&c| c != '\n') {
                    text.push(inner);
                    match inner {
                        '\\' => text.extend(chars.next_if(|&c| c != '\n')),
                        char::REPLACEMENT_CHARACTER if damaged.last() != Some(&start) => damaged.push(start),
                        _ if inner == c => break,
                        _ => {}
                    }
                }
                tokens.push((start, Token::Quoted));
            }
            _ if is_blank(c) => {}
            _ if in_word(c) => {
                text.extend(std::iter::from_fn(|| chars.next_if(|&c| in_word(c))));
                tokens.push((start, Token::Word(text[start..].into())));
            }
            // Protobuf takes `name [...]` for a list of messages, but our parser only `name: [...]`.
            '[' if matches!(tokens.last(), Some((_, Token::Word(_)))) => {
                if text[..start].ends_with(' ') {
                    text.replace_range(start - 1..start, ":");
                } else {
                    text.insert(start, ':');
                }
                tokens.extend([(start, Token::Mark(':')), (start, Token::Mark(c))]);
            }
            _ => tokens.push((start, Token::Mark(c))),
        }
    }
    let root = Entry { children: fields(&mut tokens.into_iter().peekable(), 0), ..Entry::default() };
    Outline { text, root, damaged }
}

/// Reads fields up to the end of the enclosing message.
fn fields(tokens: &mut Tokens, depth: usize) -> Vec<Entry> {
    let mut entries = Vec::new();
    while let Some((offset, token)) = tokens.next() {
        let name = match token {
            Token::Word(name) => name,
            Token::Mark('}' | '>') if depth > 0 => break,
            _ => continue,
        };
        let colon = eat(tokens, ':');
        let in_list = eat(tokens, '[');
        loop {
            let children = if depth < DEEPEST && (eat(tokens, '{') || eat(tokens, '<')) {
                fields(tokens, depth + 1)
            } else if colon && tokens.next_if(|(_, token)| !matches!(token, Token::Mark(_))).is_some() {
                while tokens.next_if(|(_, token)| *token == Token::Quoted).is_some() {}
                Vec::new()
            } else {
                break;
            };
            entries.push(Entry { name: name.clone(), offset, children });
            if !(in_list && eat(tokens, ',')) {
                break;
            }
        }
    }
    entries
}

fn eat(tokens: &mut Tokens, mark: char) -> bool {
    tokens.next_if(|(_, token)| *token == Token::Mark(mark)).is_some()
}
