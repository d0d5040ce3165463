//! Finds mistakes that CEL accepts, but that would make a rule never apply, or always.

use cel::{
    IdedExpr, Value,
    common::ast::{CallExpr, Expr, LiteralValue, SelectExpr, operators as names},
};

use super::ROOT_CONTEXT;
use crate::policy::PastCall;

/// Describes the mistake in the outermost part of an expression. `past_calls` are the variables that hold items of
/// `history`.
pub(super) fn find(expression: &IdedExpr, past_calls: &[&str]) -> Option<String> {
    match &expression.expr {
        Expr::Select(select) if is_of(select, past_calls) && !PastCall::FIELDS.contains(&&*select.field) => {
            Some(format!("a call in `history` has no `{:.60}`; it has {}", select.field, PastCall::FIELDS.join(", ")))
        }
        Expr::Call(call) => unknown_status(call, past_calls).or_else(|| invalid_time(call, expression)),
        _ => None,
    }
}

/// Whether the items of this list are those of `history`.
pub(super) fn is_history(list: &IdedExpr) -> bool {
    matches!(&list.expr, Expr::Ident(name) if name == "history")
}

fn is_of(select: &SelectExpr, variables: &[&str]) -> bool {
    matches!(&select.operand.expr, Expr::Ident(name) if variables.contains(&name.as_str()))
}

fn text_of(expression: &IdedExpr) -> Option<&str> {
    match &expression.expr {
        Expr::Literal(LiteralValue::String(text)) => Some(text.inner()),
        _ => None,
    }
}

fn unknown_status(call: &CallExpr, past_calls: &[&str]) -> Option<String> {
    let is_status = |operand: &IdedExpr| match &operand.expr {
        Expr::Select(select) => select.field == "status" && is_of(select, past_calls),
        _ => false,
    };
    if ![names::EQUALS, names::NOT_EQUALS, names::IN].contains(&&*call.func_name) || !call.args.iter().any(is_status) {
        return None;
    }
    let values = call.args.iter().flat_map(|operand| match &operand.expr {
        Expr::List(list) => &list.elements[..],
        _ => std::slice::from_ref(operand),
    });
    let unknown = values.filter_map(text_of).find(|text| !PastCall::STATUSES.contains(text))?;
    Some(format!("there is no status `{unknown:.60}`; there are {}", PastCall::STATUSES.join(", ")))
}

fn invalid_time(call: &CallExpr, expression: &IdedExpr) -> Option<String> {
    let example = match (&*call.func_name, &call.target, &call.args[..]) {
        ("duration", None, [text]) if text_of(text).is_some() => "720h",
        ("timestamp", None, [text]) if text_of(text).is_some() => "2030-01-31T00:00:00Z",
        _ => return None,
    };
    let is_invalid = Value::resolve(expression, &ROOT_CONTEXT).is_err();
    is_invalid.then(|| format!("a {} is written like '{example}'", call.func_name))
}
