//! XML as a tree. Entities are never expanded.

use quick_xml::Reader;
use quick_xml::errors::{Error, IllFormedError};
use quick_xml::events::{BytesStart, Event};

use super::{Lines, Node, malformed, tidy};
use crate::{Cause, Limit, ReadError};

pub fn parse(text: &str) -> Result<Node, ReadError> {
    let mut reader = Reader::from_str(text);
    reader.config_mut().expand_empty_elements = true;
    let mut lines = Lines::new(text);
    let mut document = Node { line: 1, ..Node::default() };
    let mut open = Vec::<Node>::new();
    let mut content = String::new();
    let mut nodes = 0;
    loop {
        let line = lines.at(reader.buffer_position() as usize);
        match reader.read_event().map_err(|error| cause(error).at(line))? {
            Event::Start(tag) => {
                open.push(element(&tag, line, &mut nodes)?);
                Limit::Depth.check(open.len())?;
                content.clear();
            }
            Event::Text(text) => content.push_str(&text),
            Event::CData(text) => content.push_str(&text),
            Event::GeneralRef(name) => content.extend(["&", &name, ";"]),
            Event::End(_) => {
                let closed = open.pop().map(|node| Node { text: tidy(&content).into(), ..node });
                open.last_mut().unwrap_or(&mut document).children.extend(closed);
                content.clear();
            }
            Event::DocType(declaration) if declaration.contains("<!ENTITY") => {
                return Err(Cause::Entities.at(line));
            }
            Event::Eof if open.is_empty() && !document.children.is_empty() => return Ok(document),
            Event::Eof => return Err(Cause::Truncated.at(line)),
            _ => {}
        }
    }
}

fn element(tag: &BytesStart, line: usize, nodes: &mut usize) -> Result<Node, ReadError> {
    let mut node = Node { name: tag.local_name().as_ref().into(), line, ..Node::default() };
    // The check for repeated attributes takes quadratic time.
    for attribute in tag.attributes().with_checks(false) {
        let attribute = attribute.map_err(|error| malformed("XML", error).at(line))?;
        let (name, text) = (attribute.key.0.into(), tidy(&attribute.value).into());
        node.children.push(Node { name, text, line, ..Node::default() });
        Limit::Columns.check(node.children.len())?;
    }
    *nodes += 1 + node.children.len();
    Limit::Nodes.check(*nodes)?;
    Ok(node)
}

fn cause(error: Error) -> Cause {
    match error {
        // The parser's syntax errors are constructs that the file ends in the middle of.
        Error::Syntax(_) | Error::IllFormed(IllFormedError::MissingEndTag(_)) => Cause::Truncated,
        other => malformed("XML", other),
    }
}
