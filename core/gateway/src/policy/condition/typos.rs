//! Finds mistakes that CEL accepts, but that would make a rule never apply, or always.

use cel::{
    IdedExpr, Value,
    common::{
        ast::{CallExpr, ComprehensionExpr, Expr, LiteralValue, SelectExpr, operators as names},
        types::CelTimestamp,
    },
};
use chrono::Utc;

use super::ROOT_CONTEXT;
use crate::policy::PastCall;

const USE_OF_NOW: &str =
    "`now` is used as in `now.getHours('Europe/Berlin')` or `now > timestamp('2030-01-31T00:00:00Z')`";

/// Describes the mistake in the outermost part of an expression. `past_calls` are the variables that hold items of
/// `history`.
pub(super) fn find(expression: &IdedExpr, past_calls: &[&str]) -> Option<String> {
    match &expression.expr {
        Expr::Select(select) if is_of(select, past_calls) && !PastCall::FIELDS.contains(&&*select.field) => {
            Some(format!("a call in `history` has no `{:.60}`; it has {}", select.field, PastCall::FIELDS.join(", ")))
        }
        Expr::Select(select) if is_named(&select.operand, "history") => {
            Some("`history` is a list; write `history.size()` or `history.exists(c, …)`".to_owned())
        }
        Expr::Select(select) if is_named(&select.operand, "now") => Some(USE_OF_NOW.to_owned()),
        Expr::Call(call) if call.func_name == "sum" && (call.target.is_none() || !call.args.is_empty()) => {
            Some("write it as `list.sum()`".to_owned())
        }
        Expr::Call(call) => unknown_status(call, past_calls)
            .or_else(|| invalid_time(call, expression))
            .or_else(|| fails_on_now(call, expression).then(|| USE_OF_NOW.to_owned())),
        _ => None,
    }
}

/// Whether the items of this list are those of `history`.
pub(super) fn is_history(list: &IdedExpr) -> bool {
    match &list.expr {
        Expr::Comprehension(each) => is_filter(each) && is_history(&each.iter_range),
        _ => is_named(list, "history"),
    }
}

/// The step of a `filter` is `condition ? result + [item] : result`.
fn is_filter(each: &ComprehensionExpr) -> bool {
    fn second_operand(expression: &IdedExpr) -> Option<&IdedExpr> {
        if let Expr::Call(call) = &expression.expr { call.args.get(1) } else { None }
    }
    match second_operand(&each.loop_step).and_then(second_operand).map(|added| &added.expr) {
        Some(Expr::List(added)) => matches!(&added.elements[..], [item] if is_named(item, &each.iter_var)),
        _ => false,
    }
}

fn is_named(expression: &IdedExpr, variable: &str) -> bool {
    matches!(&expression.expr, Expr::Ident(name) if name == variable)
}

fn is_of(select: &SelectExpr, variables: &[&str]) -> bool {
    variables.iter().any(|variable| is_named(&select.operand, variable))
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

/// Whether a call on nothing but `now` and texts fails, as it does with an unknown time zone.
fn fails_on_now(call: &CallExpr, expression: &IdedExpr) -> bool {
    let operands = || call.target.as_deref().into_iter().chain(&call.args);
    if !operands().any(|it| is_named(it, "now")) || !operands().all(|it| is_named(it, "now") || text_of(it).is_some()) {
        return false;
    }
    let mut context = ROOT_CONTEXT.new_inner_scope();
    context.add_variable_as_val("now", Box::new(CelTimestamp::from(Utc::now().fixed_offset())));
    Value::resolve(expression, &context).is_err()
}
