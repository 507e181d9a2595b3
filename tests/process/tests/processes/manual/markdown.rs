//! Parses a page of the manual into the parts that the tests check: its code blocks, its links and
//! the anchors of its headings.

use std::fs;
use std::path::{Path, PathBuf};

use pulldown_cmark::{CodeBlockKind, Event, Options, Parser, Tag, TagEnd};

#[derive(Default)]
pub(super) struct Page {
    pub(super) blocks: Vec<Block>,
    /// The links, pictures included.
    pub(super) links: Vec<Link>,
    pub(super) anchors: Vec<String>,
}

pub(super) struct Block {
    pub(super) language: String,
    pub(super) text: String,
}

pub(super) struct Link {
    pub(super) target: String,
    /// The last words in backticks in the link's text.
    pub(super) code: Option<String>,
}

pub(super) fn root() -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..")
}

impl Page {
    /// Reads a page. A relative path starts at the root of the source tree.
    pub(super) fn read(path: impl AsRef<Path>) -> Self {
        let (source, mut page) = (fs::read_to_string(root().join(path)).unwrap(), Self::default());
        // `text` collects the code block or the heading that is open.
        let (mut text, mut is_in_link) = (String::new(), false);
        for event in Parser::new_ext(&source, Options::ENABLE_TABLES) {
            match event {
                Event::Start(Tag::CodeBlock(kind)) => {
                    let language = if let CodeBlockKind::Fenced(name) = kind {
                        name.to_string()
                    } else {
                        "".into()
                    };
                    page.blocks.push(Block { language, text: String::new() });
                    text.clear();
                }
                Event::End(TagEnd::CodeBlock) => {
                    page.blocks.last_mut().unwrap().text = text.clone()
                }
                Event::Start(Tag::Heading { .. }) => text.clear(),
                Event::End(TagEnd::Heading(_)) => page.add_anchor(&text),
                Event::Start(Tag::Link { dest_url, .. } | Tag::Image { dest_url, .. }) => {
                    page.links.push(Link { target: dest_url.to_string(), code: None });
                    is_in_link = true;
                }
                Event::End(TagEnd::Link | TagEnd::Image) => is_in_link = false,
                Event::Code(code) => {
                    text += &code;
                    if is_in_link {
                        page.links.last_mut().unwrap().code = Some(code.to_string());
                    }
                }
                Event::Text(words) => text += &words,
                _ => {}
            }
        }
        page
    }

    /// Adds a heading's anchor, as GitHub makes it. A repeated heading gets a number.
    fn add_anchor(&mut self, heading: &str) {
        let name = heading
            .to_lowercase()
            .replace(|c: char| !c.is_alphanumeric() && !" -_".contains(c), "");
        let name = name.replace(' ', "-");
        let mut names =
            [name.clone()].into_iter().chain((1..).map(|number| format!("{name}-{number}")));
        self.anchors.push(names.find(|name| !self.anchors.contains(name)).unwrap());
    }
}
