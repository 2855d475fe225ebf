//! JSON as a tree whose nodes know their lines, which `serde_json::Value` does not.

use std::fmt;

use serde::de::{self, DeserializeSeed, Deserializer, MapAccess, SeqAccess, Visitor};

use super::{Lines, Node, malformed, tidy};
use crate::{Cause, Limit, ReadError};

pub fn parse(text: &str) -> Result<Node, ReadError> {
    let mut builder = Builder { lines: Lines::new(text), depth: 0, nodes: 0, excess: None };
    let mut parser = serde_json::Deserializer::from_str(text);
    let root = builder.deserialize(&mut parser).and_then(|root| parser.end().map(|()| root));
    root.map_err(|error| match builder.excess {
        Some(excess) => excess,
        None if error.is_eof() => Cause::Truncated.at(error.line()),
        None => malformed("JSON", &error).at(error.line()),
    })
}

struct Builder<'a> {
    /// Stands at the last string that was seen, which for a number is its key.
    lines: Lines<'a>,
    depth: usize,
    nodes: usize,
    excess: Option<ReadError>,
}

impl Builder<'_> {
    fn leaf<E>(&self, text: impl Into<Box<str>>) -> Result<Node, E> {
        Ok(Node { text: text.into(), line: self.lines.line, ..Node::default() })
    }

    fn parent<E>(&self, children: Vec<Node>) -> Result<Node, E> {
        let line = children.first().map_or(self.lines.line, |first| first.line);
        Ok(Node { line, children, ..Node::default() })
    }
}

impl<'de> DeserializeSeed<'de> for &mut Builder<'de> {
    type Value = Node;

    fn deserialize<D: Deserializer<'de>>(self, deserializer: D) -> Result<Node, D::Error> {
        self.nodes += 1;
        if let Err(excess) = Limit::Nodes.check(self.nodes).and(Limit::Depth.check(self.depth)) {
            self.excess = Some(excess);
            return Err(de::Error::custom("over a limit"));
        }
        self.depth += 1;
        let node = deserializer.deserialize_any(&mut *self);
        self.depth -= 1;
        node
    }
}

impl<'de> Visitor<'de> for &mut Builder<'de> {
    type Value = Node;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("any value")
    }

    fn visit_unit<E>(self) -> Result<Node, E> {
        self.leaf("")
    }

    fn visit_bool<E>(self, value: bool) -> Result<Node, E> {
        self.leaf(value.to_string())
    }

    fn visit_i64<E>(self, value: i64) -> Result<Node, E> {
        self.leaf(value.to_string())
    }

    fn visit_u64<E>(self, value: u64) -> Result<Node, E> {
        self.leaf(value.to_string())
    }

    fn visit_f64<E>(self, value: f64) -> Result<Node, E> {
        self.leaf(format!("{value:?}"))
    }

    fn visit_str<E>(self, value: &str) -> Result<Node, E> {
        self.leaf(tidy(value))
    }

    /// A string without escapes is a slice of the text, so its address gives its place.
    fn visit_borrowed_str<E>(self, value: &'de str) -> Result<Node, E> {
        self.lines.at(value.as_ptr().addr() - self.lines.text.as_ptr().addr());
        self.leaf(tidy(value))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<Node, A::Error> {
        let mut children = Vec::new();
        while let Some(item) = items.next_element_seed(&mut *self)? {
            children.push(item);
        }
        self.parent(children)
    }

    fn visit_map<A: MapAccess<'de>>(self, mut members: A) -> Result<Node, A::Error> {
        let mut children = Vec::new();
        while let Some(key) = members.next_key_seed(&mut *self)? {
            // A key is not a node of its own.
            self.nodes -= 1;
            children.push(Node { name: key.text, ..members.next_value_seed(&mut *self)? });
        }
        self.parent(children)
    }
}
