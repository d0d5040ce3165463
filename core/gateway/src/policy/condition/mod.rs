//! A rule's `when`: an expression in CEL.
//!
//! The `cel` crate parses and evaluates it. Before that, `rewrite` changes the expression in two ways. Its operators
//! become those of `operators`, which fail where a server could read a value differently. And whatever takes time in
//! proportion to a value is counted in `work`, which ends an evaluation at the same point on every machine.

mod operators;
mod rewrite;
mod typos;
mod values;
mod work;

use std::{
    fmt,
    sync::{Arc, LazyLock, OnceLock},
};

use cel::{
    Context, Env, ExecutionError, IdedExpr, Value,
    common::{
        types::{CelNull, CelString, CelTimestamp},
        value::{CowVal, Val},
    },
    context::VariableResolver,
};

pub(super) use self::work::WORK_LIMIT;
use self::{operators::Patterns, rewrite::Rewriter};
use super::Facts;
use crate::base::{Error, Result};

const MAX_SOURCE_BYTES: usize = 8 * 1024;
const MAX_DEPTH: u16 = 32;

const VARIABLES: [&str; 10] =
    ["args", "server", "tool", "toolset", "annotations", "tenant", "user", "attributes", "history", "now"];

static ENV: LazyLock<Arc<Env>> = LazyLock::new(|| {
    let mut env = Env::stdlib();
    env.add_extension(cel::extensions::strings).expect("the extension is added once");
    operators::declare(&mut env);
    Arc::new(env)
});
static ROOT_CONTEXT: LazyLock<Context<'static, 'static>> = LazyLock::new(|| Context::with_env(ENV.clone()));

/// Which facts a condition may read, of those that are not always at hand.
#[derive(Clone, Copy, Default)]
pub(crate) struct Reads {
    /// `args` or `attributes`, which the log of a plain call may lack.
    pub(crate) payloads: bool,
    pub(crate) annotations: bool,
    pub(crate) history: bool,
    /// The `args` of the calls in `history`.
    pub(crate) past_arguments: bool,
}

pub(super) struct Condition {
    expression: IdedExpr,
    /// The regular expressions of its calls of `matches`.
    patterns: Patterns,
    /// The work of evaluating each of its parts once.
    step_cost: usize,
    pub(super) reads: Reads,
}

impl Condition {
    pub(super) fn compile(source: &str) -> Result<Self> {
        if source.len() > MAX_SOURCE_BYTES {
            return Err(Error::invalid(format!("`when` may have {MAX_SOURCE_BYTES} bytes")));
        }
        if source.trim().is_empty() {
            return Err(Error::invalid("`when` is empty; leave it out for a rule that always applies"));
        }

        let parsed = ENV.parser().max_recursion_depth(MAX_DEPTH).parse_with_source_info(source);
        let (mut expression, source_info) = parsed.map_err(|errors| match errors.errors.first() {
            Some(error) if error.msg.contains("Recursion limit") => {
                Error::invalid(format!("`when` is not valid: it may be nested {MAX_DEPTH} levels deep"))
            }
            Some(error) => invalid_at(error.pos.0.max(1), error.pos.1.max(1), &error.msg)
                .append(". CEL's operators are ==, !=, <, <=, >, >=, in, &&, || and !"),
            None => Error::invalid("`when` is not CEL"),
        })?;

        let mut rewriter = Rewriter::new(&source_info);
        rewriter.rewrite(&mut expression)?;
        let Rewriter { patterns, nodes, reads, .. } = rewriter;
        Ok(Self {
            expression,
            patterns: Patterns(patterns.into()),
            step_cost: nodes * work::STEP + source.len(),
            reads,
        })
    }

    /// An estimate of the memory that it takes.
    pub(super) fn bytes(&self) -> usize {
        2 * self.step_cost + self.patterns.0.iter().map(|pattern| pattern.bytes()).sum::<usize>()
    }
}

fn invalid_at(line: impl fmt::Display, column: impl fmt::Display, cause: &str) -> Error {
    Error::invalid(format!("`when` is not valid at line {line}, column {column}: {cause:.300}"))
}

/// Why a condition has no value. It quotes nothing but a key, because the caller and the model are told.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Unevaluable {
    TooMuchWork,
    Error(String),
}

impl From<ExecutionError> for Unevaluable {
    fn from(error: ExecutionError) -> Self {
        Self::Error(match error {
            ExecutionError::NoSuchKey(key) => format!("`{key:.60}` is missing"),
            ExecutionError::UndeclaredReference(_) => "a value is missing".to_owned(),
            ExecutionError::NoSuchOverload(_) => "a value has the wrong type".to_owned(),
            ExecutionError::FunctionError { function, message } if function == values::DOUBT => message,
            _ => "an operation fails on its values".to_owned(),
        })
    }
}

impl fmt::Display for Unevaluable {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::TooMuchWork => f.write_str("it takes too much work"),
            Self::Error(cause) => f.write_str(cause),
        }
    }
}

/// Evaluates conditions for one call, within one limit on work. It has to be used up on the thread that made it,
/// without an `await` in between.
pub(super) struct Evaluation<'a> {
    facts: &'a Facts,
    /// The value of each of [`VARIABLES`], from when a condition first reads it.
    values: [OnceLock<Option<Box<dyn Val>>>; VARIABLES.len()],
}

impl<'a> Evaluation<'a> {
    pub(super) fn new(facts: &'a Facts, work_limit: usize) -> Self {
        work::begin(work_limit);
        Self { facts, values: Default::default() }
    }

    pub(super) fn holds(&self, condition: &Condition) -> Result<bool, Unevaluable> {
        // The interpreter calls this before each turn of a loop.
        let is_out_of_work = || work::spend(condition.step_cost).is_err();
        let mut context = ROOT_CONTEXT.new_inner_scope();
        context.set_variable_resolver(self);
        context.set_interrupt(&is_out_of_work);
        if !condition.patterns.0.is_empty() {
            context.add_variable_as_val(operators::PATTERNS, Box::new(condition.patterns.clone()));
        }

        let value = Value::resolve(&condition.expression, &context);
        // `||` and `&&` can absorb the error, and a value may have been left unread.
        work::spend(0).map_err(|_| Unevaluable::TooMuchWork)?;
        match value? {
            Value::Bool(holds) => Ok(holds),
            _ => Err(Unevaluable::Error("it is neither true nor false".into())),
        }
    }

    fn value_of(&self, variable: &str) -> Option<Box<dyn Val>> {
        let text = |text: &str| -> Box<dyn Val> { Box::new(CelString::from(text.to_owned())) };
        let text_or_null = |value: Option<&str>| value.map_or_else(|| Box::new(CelNull) as Box<dyn Val>, text);
        let facts = self.facts;
        Some(match variable {
            "args" => values::of_json(facts.arguments.clone()?),
            "server" => text(&facts.server),
            "tool" => text(facts.tool.as_ref()?),
            "toolset" => text_or_null(facts.toolset.as_deref()),
            "annotations" => values::of_json(facts.annotations()?),
            "tenant" => text(&facts.tenant),
            "user" => text_or_null(facts.user.as_deref()),
            "attributes" => values::of_json(facts.attributes.as_json().clone()),
            "history" => values::of_json(facts.history.clone()?),
            "now" => Box::new(CelTimestamp::from(facts.time.fixed_offset())),
            _ => return None,
        })
    }
}

impl VariableResolver for Evaluation<'_> {
    fn resolve<'b>(&'b self, variable: &str) -> Option<CowVal<'b, 'b>> {
        let index = VARIABLES.iter().position(|name| *name == variable)?;
        let value = self.values[index].get_or_init(|| self.value_of(variable)).as_ref()?;
        Some(CowVal::Borrowed(value.as_ref()))
    }
}

#[cfg(test)]
mod tests;
