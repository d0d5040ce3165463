//! Checks the names in a parsed condition, and prepares it for evaluation.

use cel::{
    IdedExpr,
    common::ast::{CallExpr, EntryExpr, Expr, LiteralValue, SourceInfo, operators as names},
};

use super::{Reads, VARIABLES, invalid_at, operators, typos, work};
use crate::base::{Error, Regex, Result};

/// The functions that a condition may call, and how much work each does for a byte of its arguments. Those whose result
/// can be far longer than their arguments, such as `replace`, are left out.
const FUNCTIONS: [(&str, usize); 3] = [
    (
        "size sum contains startsWith endsWith int uint double bool type dyn timestamp duration hasValue getDate \
         getDayOfMonth getDayOfWeek getDayOfYear getFullYear getHours getMilliseconds getMinutes getMonth getSeconds",
        1,
    ),
    ("string bytes lowerAscii upperAscii trim substring value orValue or", work::COPY),
    ("split", work::STEP * work::COPY),
];
const TYPES: [&str; 10] = ["bool", "bytes", "double", "int", "list", "map", "null_type", "string", "type", "uint"];

const MACROS: [&str; 5] = ["all", "exists", "exists_one", "map", "filter"];

struct LoopVariable {
    name: String,
    /// Whether its values are the items of `history`.
    is_past_call: bool,
}

pub(super) struct Rewriter<'a> {
    source_info: &'a SourceInfo,
    /// The variables of the loops around the current expression, the outermost first.
    loop_variables: Vec<LoopVariable>,
    pub(super) patterns: Vec<Regex>,
    pub(super) nodes: usize,
    pub(super) reads: Reads,
}

impl<'a> Rewriter<'a> {
    pub(super) fn new(source_info: &'a SourceInfo) -> Self {
        Self { source_info, loop_variables: Vec::new(), patterns: Vec::new(), nodes: 0, reads: Reads::default() }
    }

    pub(super) fn rewrite(&mut self, expression: &mut IdedExpr) -> Result<()> {
        self.nodes += 1;
        let id = expression.id;
        if let Some(mistake) = typos::find(expression, &self.past_call_variables()) {
            return Err(self.invalid(id, &mistake));
        }

        match &mut expression.expr {
            Expr::Literal(literal) => {
                self.reads.past_arguments |= matches!(literal, LiteralValue::String(text) if text.inner() == "args");
            }
            Expr::Ident(name) => self.check_name(name, id)?,
            Expr::Select(select) => {
                self.reads.past_arguments |= select.field == "args";
                self.rewrite(&mut select.operand)?;
            }
            Expr::List(list) => list.elements.iter_mut().try_for_each(|item| self.rewrite_counted(item, work::COPY))?,
            Expr::Map(map) => {
                for entry in &mut map.entries {
                    if let EntryExpr::MapEntry(entry) = &mut entry.expr {
                        self.rewrite_counted(&mut entry.key, work::COPY)?;
                        self.rewrite_counted(&mut entry.value, work::COPY)?;
                    }
                }
            }
            Expr::Comprehension(each) => {
                let is_past_call = typos::is_history(&each.iter_range);
                self.rewrite_counted(&mut each.iter_range, work::COPY)?;
                self.loop_variables.push(LoopVariable { name: each.iter_var.clone(), is_past_call });
                for part in [&mut each.accu_init, &mut each.loop_cond, &mut each.loop_step, &mut each.result] {
                    self.rewrite(part)?;
                }
                self.loop_variables.pop();
            }
            Expr::Call(call) => {
                // Selecting from an optional value, or from one that was just made, copies what is selected.
                let copies = [names::INDEX, names::OPT_INDEX, names::OPT_SELECT].contains(&&*call.func_name);
                self.rewrite_call(call, id)?;
                if copies {
                    count_work(expression, 1);
                }
            }
            Expr::Struct(_) | Expr::Unspecified => return Err(self.invalid(id, "a condition cannot build a message")),
        }
        Ok(())
    }

    /// An inner loop's variable hides an outer one of the same name.
    fn past_call_variables(&self) -> Vec<&str> {
        let is_past_call =
            |name: &&str| self.loop_variables.iter().rfind(|it| it.name == *name).is_some_and(|it| it.is_past_call);
        self.loop_variables.iter().map(|it| it.name.as_str()).filter(is_past_call).collect()
    }

    fn rewrite_counted(&mut self, expression: &mut IdedExpr, factor: usize) -> Result<()> {
        self.rewrite(expression)?;
        count_work(expression, factor);
        Ok(())
    }

    fn check_name(&mut self, name: &str, id: u64) -> Result<()> {
        if is_accumulator(name) || self.loop_variables.iter().any(|variable| variable.name == name) {
            return Ok(());
        }
        self.reads.payloads |= matches!(name, "args" | "attributes");
        self.reads.annotations |= name == "annotations";
        self.reads.history |= name == "history";
        if VARIABLES.contains(&name) || TYPES.contains(&name) {
            return Ok(());
        }
        Err(self.invalid(id, &format!("there is no variable `{name:.60}`; there are {}", VARIABLES.join(", "))))
    }

    fn rewrite_call(&mut self, call: &mut CallExpr, id: u64) -> Result<()> {
        if call.func_name == "matches" {
            return self.rewrite_matches(call, id);
        }

        let is_operator = !call.func_name.starts_with(|first: char| first.is_ascii_alphabetic())
            && !call.func_name.chars().all(|it| it.is_ascii_alphanumeric() || it == '_' || it == '.');
        if is_operator {
            // The interpreter recognizes the steps of `map` and `filter`, and builds their lists without copying.
            let is_loop_step =
                matches!(call.args.first().map(|it| &it.expr), Some(Expr::Ident(it)) if is_accumulator(it));
            call.args.iter_mut().try_for_each(|argument| self.rewrite(argument))?;
            if let [_, index] = &mut call.args[..]
                && [names::INDEX, names::OPT_INDEX].contains(&&*call.func_name)
            {
                count_work(index, work::COPY);
            }
            if !is_loop_step && let Some(replacement) = operators::replacement_of(&call.func_name) {
                call.func_name = replacement;
            }
            return Ok(());
        }

        if MACROS.contains(&&*call.func_name) {
            return Err(self.invalid(id, &format!("write it as `list.{}(item, expression)`", call.func_name)));
        }
        let known = FUNCTIONS.iter().find(|(names, _)| names.split_whitespace().any(|name| name == call.func_name));
        let Some((_, factor)) = known else {
            return Err(self.invalid(id, &format!("there is no function `{:.60}`", call.func_name)));
        };
        let mut operands = call.target.as_deref_mut().into_iter().chain(&mut call.args);
        operands.try_for_each(|operand| self.rewrite_counted(operand, *factor))
    }

    /// Compiles the regular expression now, so that a wrong one is refused and a right one is compiled once.
    fn rewrite_matches(&mut self, call: &mut CallExpr, id: u64) -> Result<()> {
        let operands: Vec<_> =
            call.target.take().map(|target| *target).into_iter().chain(call.args.drain(..)).collect();
        let Ok([mut text, IdedExpr { expr: Expr::Literal(LiteralValue::String(source)), id }]) =
            <[_; 2]>::try_from(operands)
        else {
            return Err(self.invalid(id, "`matches` takes a regular expression that is written as a string"));
        };

        self.rewrite(&mut text)?;
        let pattern = Regex::new(&source).map_err(|error| self.invalid(id, &error.detail))?;
        call.func_name = operators::MATCHES.into();
        call.args = vec![text, node(Expr::Ident(operators::PATTERNS.into())), integer(self.patterns.len())];
        self.patterns.push(pattern);
        Ok(())
    }

    fn invalid(&self, id: u64, cause: &str) -> Error {
        let source = &self.source_info.source;
        let offset = self.source_info.offset_for(id).map_or(0, |(start, _)| start as usize);
        let before = &source[..source.floor_char_boundary(offset)];
        let line = before.rsplit('\n').next().unwrap_or_default();
        invalid_at(before.matches('\n').count() + 1, line.chars().count() + 1, cause)
    }
}

/// The variable in which a loop collects its result.
fn is_accumulator(name: &str) -> bool {
    name.starts_with('@')
}

fn node(expr: Expr) -> IdedExpr {
    IdedExpr { id: 0, expr }
}

fn integer(value: usize) -> IdedExpr {
    node(Expr::Literal(LiteralValue::Int((value as i64).into())))
}

/// Makes each evaluation of the expression count as `factor` units of work for each byte of its value.
fn count_work(expression: &mut IdedExpr, factor: usize) {
    if !matches!(expression.expr, Expr::Literal(_)) {
        let args = vec![std::mem::take(expression), integer(factor)];
        *expression = node(Expr::Call(CallExpr { func_name: operators::SPEND.into(), target: None, args }));
    }
}
