//! JSON and XML in one shape, with the line of every value.

use crate::{Cause, ReadError};

/// A JSON value or an XML element. Members, items, elements and attributes are all children.
#[derive(Debug, Default)]
pub struct Node {
    /// Empty for an item of a JSON list.
    pub name: Box<str>,
    /// Empty for `null`.
    pub text: Box<str>,
    pub line: usize,
    pub children: Vec<Node>,
}

impl Node {
    /// The first child of this name, in any letter case.
    pub fn get(&self, name: &str) -> Option<&Node> {
        self.children.iter().find(|child| child.name.eq_ignore_ascii_case(name))
    }

    pub fn require(&self, name: &'static str) -> Result<&Node, ReadError> {
        self.get(name).ok_or(Cause::MissingField(name).at(self.line))
    }

    /// The text of a child; empty if there is none.
    pub fn text_of(&self, name: &str) -> &str {
        self.get(name).map_or("", |child| &child.text)
    }

    /// This node and all below it, in the order of the file.
    pub fn walk(&self) -> impl Iterator<Item = &Node> {
        let mut stack = vec![std::slice::from_ref(self).iter()];
        std::iter::from_fn(move || {
            loop {
                if let Some(node) = stack.last_mut()?.next() {
                    stack.push(node.children.iter());
                    return Some(node);
                }
                stack.pop();
            }
        })
    }

    pub fn named(&self, name: &str) -> impl Iterator<Item = &Node> {
        self.walk().filter(move |node| node.name.eq_ignore_ascii_case(name))
    }

    /// The nodes, at any depth, that have a child of this name; `None` if there are none.
    pub fn records_with(&self, field: &str) -> Option<Vec<&Node>> {
        let records: Vec<_> = self.walk().filter(|node| node.get(field).is_some()).collect();
        (!records.is_empty()).then_some(records)
    }
}
