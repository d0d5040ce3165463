//! The operators that take the place of CEL's own.
//!
//! In CEL, `"22" == 22` is false. But many servers convert the one to the other, so a rule against port 22 would let
//! `"22"` through. Here, values of different types cannot be compared, and the rule applies. The same holds for two
//! numbers that are equal as `double`s but not as they are written. Arithmetic takes integers and `double`s together,
//! because JSON does not tell them apart.

use std::{any::Any, cmp::Ordering, sync::Arc};

use cel::{
    Env, ExecutionError,
    common::{
        ast::operators as names,
        functions::Function,
        types::{CelBool, CelDouble, CelInt, CelList, CelString, CelUInt, DYN_TYPE, Kind, Type},
        value::{CowVal, StaticVal, Val},
    },
};

use super::{
    values::{Unclear, doubt},
    work,
};
use crate::base::{Regex, json::MAX_EXACT_INTEGER};

type Result<T> = std::result::Result<T, ExecutionError>;

/// `@spend(value, factor)` counts the work of using a value, and returns the value.
pub(super) const SPEND: &str = "@spend";
/// `@matches(text, @patterns, index)` searches with one of the condition's regular expressions.
pub(super) const MATCHES: &str = "@matches";
pub(super) const PATTERNS: &str = "@patterns";

const MAX_NESTING: usize = 128;

const REPLACED: [(&str, Function); 12] = [
    (names::EQUALS, |it| boolean(equal(&*it[0], &*it[1], 0)?)),
    (names::NOT_EQUALS, |it| boolean(!equal(&*it[0], &*it[1], 0)?)),
    (names::IN, |it| boolean(contains(&*it[1], &*it[0])?)),
    (names::LESS, |it| boolean(order(&*it[0], &*it[1])?.is_lt())),
    (names::LESS_EQUALS, |it| boolean(order(&*it[0], &*it[1])?.is_le())),
    (names::GREATER, |it| boolean(order(&*it[0], &*it[1])?.is_gt())),
    (names::GREATER_EQUALS, |it| boolean(order(&*it[0], &*it[1])?.is_ge())),
    (names::ADD, add),
    (names::SUBSTRACT, |it| match with_doubles(&*it[0], &*it[1], |a, b| a - b) {
        Some(difference) => difference,
        None => owned(it[0].as_subtractor().ok_or_else(wrong_types)?.sub(&*it[1])),
    }),
    (names::MULTIPLY, |it| match with_doubles(&*it[0], &*it[1], |a, b| a * b) {
        Some(product) => product,
        None => owned(it[0].as_multiplier().ok_or_else(wrong_types)?.mul(&*it[1])),
    }),
    (names::DIVIDE, |it| match with_doubles(&*it[0], &*it[1], |a, b| a / b) {
        Some(quotient) => quotient,
        None => owned(it[0].as_divider().ok_or_else(wrong_types)?.div(&*it[1])),
    }),
    (names::MODULO, |it| match with_doubles(&*it[0], &*it[1], |a, b| a % b) {
        Some(remainder) => remainder,
        None => owned(it[0].as_modder().ok_or_else(wrong_types)?.modulo(&*it[1])),
    }),
];

/// The name of the function that replaces an operator, if one does. An expression cannot write such a name itself.
pub(super) fn replacement_of(operator: &str) -> Option<String> {
    REPLACED.iter().any(|(name, _)| *name == operator).then(|| format!("@strict{operator}"))
}

pub(super) fn declare(env: &mut Env) {
    let mut declare = |name: &str, arity, function: Function| {
        let parameters: Vec<_> = (0..arity).map(|_| DYN_TYPE).collect();
        env.add_overload(name, name, parameters, function).expect("each name is declared once");
    };
    for (operator, function) in REPLACED {
        declare(&replacement_of(operator).unwrap_or_default(), 2, function);
    }
    declare(SPEND, 2, |mut it| {
        work::spend_on(&*it[0], literal(&*it[1])?)?;
        Ok(it.swap_remove(0))
    });
    declare(MATCHES, 3, |it| {
        let text = it[0].downcast_ref::<CelString>().ok_or_else(wrong_types)?;
        let pattern = &it[1].downcast_ref::<Patterns>().ok_or_else(wrong_types)?.0[literal(&*it[2])?];
        work::spend_on(text, pattern.weight)?;
        boolean(pattern.engine.is_match(text.inner()))
    });
    env.add_member_overload("sum", "sum", DYN_TYPE, Vec::new(), sum).expect("each name is declared once");
}

/// An integer that `rewrite` has put into the expression.
fn literal(value: &dyn Val) -> Result<usize> {
    value.downcast_ref::<CelInt>().map(|it| **it as usize).ok_or_else(wrong_types)
}

fn boolean<'b, 'v>(value: bool) -> Result<CowVal<'b, 'v>> {
    Ok(CowVal::owned(CelBool::from(value)))
}

fn owned<'b, 'v>(value: Result<CowVal<'_, 'v>>) -> Result<CowVal<'b, 'v>> {
    Ok(CowVal::Owned(value?.into_owned()))
}

fn wrong_types() -> ExecutionError {
    doubt("a value has the wrong type")
}

fn unclear_number() -> ExecutionError {
    doubt("a number is too long to be compared exactly")
}

#[derive(Clone, Copy)]
pub(super) enum Number {
    Integer(i128),
    Double(f64),
    /// The nearest `double` to a number that has more digits.
    Rounded(f64),
}

impl Number {
    pub(super) fn of(value: &dyn Val) -> Option<Self> {
        match value.get_type().kind() {
            Kind::Double => value.downcast_ref::<CelDouble>().map(|it| Self::Double(*it.inner())),
            Kind::Int => value.downcast_ref::<CelInt>().map(|it| Self::Integer((*it.inner()).into())),
            Kind::UInt => value.downcast_ref::<CelUInt>().map(|it| Self::Integer((*it.inner()).into())),
            _ => value.downcast_ref::<Unclear>()?.0.map(Self::Rounded),
        }
    }

    fn nearest_double(self) -> f64 {
        match self {
            Self::Integer(integer) => integer as f64,
            Self::Double(double) | Self::Rounded(double) => double,
        }
    }

    fn exact_double(self) -> Option<f64> {
        match self {
            Self::Integer(integer) => {
                Some(integer as f64).filter(|it| it.abs() <= MAX_EXACT_INTEGER && *it as i128 == integer)
            }
            Self::Double(double) => Some(double),
            Self::Rounded(_) => None,
        }
    }

    pub(super) fn integer(self) -> Option<i128> {
        match self {
            Self::Integer(integer) => Some(integer),
            Self::Double(double) => (double.fract() == 0.0).then_some(double as i128),
            Self::Rounded(_) => None,
        }
    }

    /// Fails if a server that rounds to `double`s and one that does not could disagree.
    fn compare(self, other: Self) -> Result<Ordering> {
        let ordering = self.nearest_double().partial_cmp(&other.nearest_double()).ok_or_else(wrong_types)?;
        let is_certain = match (self, other) {
            _ if ordering.is_ne() => true,
            (Self::Rounded(_), _) | (_, Self::Rounded(_)) => false,
            _ => self.integer() == other.integer(),
        };
        if is_certain { Ok(ordering) } else { Err(unclear_number()) }
    }
}

/// Calculates with `double`s, if both values are numbers and not both are integers.
fn with_doubles<'b, 'v>(a: &dyn Val, b: &dyn Val, calculate: fn(f64, f64) -> f64) -> Option<Result<CowVal<'b, 'v>>> {
    let (a, b) = (Number::of(a)?, Number::of(b)?);
    if matches!((a, b), (Number::Integer(_), Number::Integer(_))) {
        return None;
    }
    let result = a.exact_double().zip(b.exact_double()).map(|(a, b)| calculate(a, b)).filter(|it| it.is_finite());
    Some(result.map(|it| CowVal::owned(CelDouble::from(it))).ok_or_else(|| doubt("a calculation has no exact result")))
}

fn add<'b, 'v>(operands: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>> {
    let (a, b) = (&*operands[0], &*operands[1]);
    if let Some(sum) = with_doubles(a, b, |a, b| a + b) {
        return sum;
    }

    work::spend_on(a, work::COPY).and(work::spend_on(b, work::COPY))?;
    if [a, b].iter().all(|it| it.get_type().kind() == Kind::List) {
        let joined: Vec<_> = items(a)?.chain(items(b)?).map(|item| item.clone_as_boxed()).collect();
        return Ok(CowVal::owned(CelList::from(joined)));
    }
    owned(a.as_adder().ok_or_else(wrong_types)?.add(b))
}

/// `list.sum()`, as in Kubernetes.
fn sum<'b, 'v>(operands: Vec<CowVal<'b, 'v>>) -> Result<CowVal<'b, 'v>> {
    items(&*operands[0])?.try_fold(CowVal::owned(CelDouble::from(0.0)), |total, item| {
        work::spend(work::STEP)?;
        with_doubles(&*total, item, |a, b| a + b).ok_or_else(wrong_types)?
    })
}

/// A list's items, or a map's keys.
fn items<'b, 'v>(value: &'b (dyn Val + 'v)) -> Result<impl Iterator<Item = &'b (dyn Val + 'v)>> {
    let mut cursor = value.as_iterable().ok_or_else(wrong_types)?.iter();
    Ok(std::iter::from_fn(move || cursor.next()))
}

fn order(a: &dyn Val, b: &dyn Val) -> Result<Ordering> {
    if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        return a.compare(b);
    }
    if a.get_type().kind() != b.get_type().kind() {
        return Err(wrong_types());
    }
    work::spend_on(a, 1)?;
    a.as_comparer().ok_or_else(wrong_types)?.compare(b)
}

fn equal(a: &dyn Val, b: &dyn Val, depth: usize) -> Result<bool> {
    work::spend(work::STEP)?;
    if let (Some(a), Some(b)) = (Number::of(a), Number::of(b)) {
        return a.compare(b).map(Ordering::is_eq);
    }

    let size = |value: &dyn Val| value.as_sizer().map(|it| it.size());
    match (a.get_type().kind(), b.get_type().kind()) {
        (Kind::NullType, other) | (other, Kind::NullType) => Ok(other == Kind::NullType),
        (Kind::Opaque, _) | (_, Kind::Opaque) => Err(doubt("a value cannot be read without doubt")),
        (kind, other) if kind != other || depth > MAX_NESTING => Err(wrong_types()),
        (Kind::List | Kind::Map, _) if size(a) != size(b) => Ok(false),
        (Kind::List, _) => all(items(a)?.zip(items(b)?).map(|(a, b)| equal(a, b, depth + 1))),
        (Kind::Map, _) => all(items(a)?.map(|key| {
            let (of_a, of_b) = a.as_indexer().zip(b.as_indexer()).ok_or_else(wrong_types)?;
            Ok(contains(b, key)? && equal(&*of_a.get(key)?, &*of_b.get(key)?, depth + 1)?)
        })),
        // Texts of different lengths are told apart at once, so the shorter one bounds the work.
        (Kind::String, _) => {
            let length = |value: &dyn Val| value.downcast_ref::<CelString>().map(|text| text.len());
            work::spend(length(a).min(length(b)).unwrap_or_default()).map(|()| a.equals(b))
        }
        _ => work::spend_on(a, 1).map(|()| a.equals(b)),
    }
}

/// As with CEL's `&&`, one `false` decides, even beside an error.
fn all(results: impl Iterator<Item = Result<bool>>) -> Result<bool> {
    let mut outcome = Ok(true);
    for result in results {
        match result {
            Ok(true) => {}
            Ok(false) | Err(ExecutionError::Interrupted) => return result,
            Err(_) => outcome = result,
        }
    }
    outcome
}

fn contains(container: &dyn Val, value: &dyn Val) -> Result<bool> {
    if container.get_type().kind() == Kind::List {
        return all(items(container)?.map(|item| equal(item, value, 0).map(|is_equal| !is_equal)))
            .map(|is_absent| !is_absent);
    }

    work::spend_on(value, 1)?;
    if container.as_container().ok_or_else(wrong_types)?.contains(value)? {
        return Ok(true);
    }
    // A map that is written in the condition may have keys of another type than the value's.
    items(container)?.next().map_or(Ok(false), |key| equal(key, value, 0))
}

/// A condition's regular expressions.
#[derive(Clone, Debug)]
pub(super) struct Patterns(pub(super) Arc<[Regex]>);

static PATTERNS_TYPE: Type = Type::simple_type(Kind::Opaque, "patterns");

impl StaticVal for Patterns {}

impl Val for Patterns {
    fn get_type(&self) -> &Type {
        Self::cel_type()
    }

    fn cel_type() -> &'static Type {
        &PATTERNS_TYPE
    }

    fn clone_as_boxed<'v>(&self) -> Box<dyn Val + 'v> {
        Box::new(self.clone())
    }

    fn as_any(&self) -> Option<&dyn Any> {
        Some(self)
    }
}
