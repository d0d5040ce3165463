//! A description as raw JSON. Only the parts that are asked for are taken apart, so examples and responses' schemas
//! cost almost nothing.

use std::{
    cell::{Cell, RefCell},
    collections::HashMap,
    rc::Rc,
};

use indexmap::IndexMap;
use percent_encoding::percent_decode_str;
use toolway_mcp::RawJson;

use crate::ReadError;

/// How many bytes reading one description may scan. A part counts each time that a reference leads to it.
const MAX_WORK: usize = 2 << 30;
/// What taking one member or item out of its parent counts as, beside its length.
const WORK_PER_VALUE: usize = 128;
const MAX_REFERENCE_CHAIN: usize = 32;

/// Why one operation cannot be offered.
#[derive(Clone, Debug)]
pub(crate) struct Defect(pub(crate) String);

impl Defect {
    pub(crate) fn new(reason: impl Into<String>) -> Self {
        Self(reason.into())
    }
}

/// The members of a JSON object, without those that are `null`. Any other value has none.
#[derive(Clone, Default)]
pub(crate) struct Object(pub(crate) IndexMap<String, RawJson>);

impl Object {
    pub(crate) fn get(&self, key: &str) -> Option<&RawJson> {
        self.0.get(key)
    }

    pub(crate) fn has(&self, key: &str) -> bool {
        self.0.contains_key(key)
    }

    pub(crate) fn text(&self, key: &str) -> Option<String> {
        text_of(self.get(key)?)
    }

    pub(crate) fn flag(&self, key: &str) -> Option<bool> {
        flag_of(&self.text(key)?)
    }

    pub(crate) fn is_set(&self, key: &str) -> bool {
        self.flag(key) == Some(true)
    }
}

/// Reads a boolean, for which YAML 1.1 has more words than JSON.
pub(crate) fn flag_of(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "true" | "yes" | "on" => Some(true),
        "false" | "no" | "off" => Some(false),
        _ => None,
    }
}

/// A string's text. A number or a boolean counts as its own spelling, since YAML lets authors leave the quotes out.
pub(crate) fn text_of(value: &RawJson) -> Option<String> {
    match value.as_bytes()[0] {
        b'"' => value.text().map(String::from).or_else(|| value.read_lossy()),
        b'{' | b'[' | b'n' => None,
        _ => Some(value.to_string()),
    }
}

/// Identifies a value by where it lies in its document.
pub(crate) type Position = (*const u8, usize);

pub(crate) fn position(value: &RawJson) -> Position {
    (value.as_bytes().as_ptr(), value.as_bytes().len())
}

pub(crate) struct Document {
    json: RawJson,
    pub(crate) root: Object,
    /// Whether it is Swagger 2.0, and not OpenAPI 3.
    pub(crate) is_swagger: bool,
    /// The children of each value that a reference has passed through.
    indexes: RefCell<HashMap<Position, Rc<HashMap<String, RawJson>>>>,
    work: Cell<usize>,
}

impl Document {
    pub(crate) fn new(json: &RawJson) -> Result<Self, ReadError> {
        let root = members(json);
        let is_swagger = match (root.text("openapi"), root.text("swagger")) {
            (Some(version), _) if version.split('.').next() == Some("3") => false,
            (None, Some(version)) if version.split('.').next() == Some("2") => true,
            (Some(version), _) | (None, Some(version)) => {
                let detail =
                    format!("the description has the version {version:.20}; OpenAPI 3 and Swagger 2.0 are read");
                return Err(ReadError::Invalid(detail));
            }
            (None, None) => {
                return Err(ReadError::Invalid(
                    "this is no OpenAPI description: it has no `openapi` or `swagger`".into(),
                ));
            }
        };
        Ok(Self { json: json.clone(), root, is_swagger, indexes: RefCell::default(), work: Cell::new(0) })
    }

    fn spend(&self, work: usize) -> Result<(), Defect> {
        self.work.set(self.work.get().saturating_add(work));
        if self.work.get() > MAX_WORK {
            return Err(Defect::new("the description repeats its parts too often to be read to its end"));
        }
        Ok(())
    }

    /// A value's members. An absent value has none.
    pub(crate) fn object<'a>(&self, value: impl Into<Option<&'a RawJson>>) -> Result<Object, Defect> {
        let Some(value) = value.into() else { return Ok(Object::default()) };
        self.spend(value.as_bytes().len())?;
        let object = members(value);
        self.spend(WORK_PER_VALUE * (1 + object.0.len()))?;
        Ok(object)
    }

    /// A value's items. An absent value has none.
    pub(crate) fn items(&self, value: Option<&RawJson>) -> Result<Vec<RawJson>, Defect> {
        let Some(value) = value else { return Ok(Vec::new()) };
        self.spend(value.as_bytes().len())?;
        let items = value.items();
        self.spend(WORK_PER_VALUE * items.len())?;
        Ok(items)
    }

    pub(crate) fn texts(&self, list: Option<&RawJson>) -> Result<Vec<String>, Defect> {
        Ok(self.items(list)?.iter().filter_map(text_of).collect())
    }

    /// Like [`Document::object`], and follows `$ref`. The members beside a reference win over those of its target.
    pub(crate) fn resolved<'a>(&self, value: impl Into<Option<&'a RawJson>>) -> Result<Object, Defect> {
        let mut object = self.object(value)?;
        for _ in 0..MAX_REFERENCE_CHAIN {
            let Some(reference) = object.0.shift_remove("$ref") else { return Ok(object) };
            let mut target = self.object(&self.target(&text_of(&reference).unwrap_or_default())?)?;
            target.0.extend(object.0);
            object = target;
        }
        Err(Defect::new("its references go round in a circle"))
    }

    /// The value that a reference such as `#/components/schemas/Pet` points to.
    pub(crate) fn target(&self, reference: &str) -> Result<RawJson, Defect> {
        let Some(fragment) = reference.strip_prefix('#') else {
            let detail = format!("it refers to another file, `{reference:.200}`; bundle the description into one file");
            return Err(Defect(detail));
        };
        let missing = || Defect(format!("it refers to `{reference:.200}`, which the description does not have"));
        let pointer = percent_decode_str(fragment).decode_utf8_lossy();

        let mut value = self.json.clone();
        for token in pointer.strip_prefix('/').ok_or_else(missing)?.split('/') {
            let key = token.replace("~1", "/").replace("~0", "~");
            value = self.index(&value)?.get(&key).ok_or_else(missing)?.clone();
        }
        Ok(value)
    }

    fn index(&self, value: &RawJson) -> Result<Rc<HashMap<String, RawJson>>, Defect> {
        if let Some(known) = self.indexes.borrow().get(&position(value)) {
            return Ok(known.clone());
        }
        let items = self.items(Some(value))?.into_iter().enumerate().map(|(index, item)| (index.to_string(), item));
        let children = Rc::new(items.chain(self.object(value)?.0).collect::<HashMap<_, _>>());
        self.indexes.borrow_mut().insert(position(value), children.clone());
        Ok(children)
    }
}

fn members(value: &RawJson) -> Object {
    Object(value.members().into_iter().filter(|(_, member)| member.as_bytes() != "null").collect())
}
