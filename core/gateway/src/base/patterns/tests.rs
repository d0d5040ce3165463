use super::*;

const HASHED: &str = "git_log_short_b9db61292cf8";

fn list<T: TryFrom<Vec<String>, Error = String>>(patterns: &[&str]) -> Result<T, String> {
    patterns.iter().map(ToString::to_string).collect::<Vec<_>>().try_into()
}

fn tools(patterns: &[&str]) -> ToolPatterns {
    list(patterns).unwrap()
}

fn names(patterns: &[&str]) -> Patterns {
    list(patterns).unwrap()
}

#[test]
fn wildcards_match_any_run_of_characters() {
    assert!(glob("a*b*c", "abc") && glob("a*b*c", "a-b-b-c") && glob("*", ""));
    assert!(!glob("a*a", "a") && !glob("a*b*c", "a-c") && !glob("a", "ab"));
}

#[test]
fn the_first_dot_splits_and_exceptions_win() {
    let patterns = tools(&["!files.write*", "files.*", "git.log.*", "*.ping", "!vault.*"]);
    assert!(patterns.matches("files", "read") && patterns.matches("git", "log.short"));
    assert!(!patterns.matches("files", "write_file") && !patterns.matches("vault", "ping"));
    assert!(patterns.may_allow_tool_of("other") && !patterns.may_allow_tool_of("vault"));
    assert!(patterns.allows_server("files") && !patterns.allows_server("git"));
}

#[test]
fn patterns_that_would_silently_match_nothing_are_refused() {
    assert!(list::<ToolPatterns>(&["time"]).unwrap_err().contains("`time.*`"));
    assert!(list::<ToolPatterns>(&["!a.b"]).unwrap_err().contains("exceptions alone"));
}

#[test]
fn each_spelling_names_its_tool_in_each_kind_of_list() {
    let plain = ["git.write", "git__write", "*.git__write", "git.git__write", "git__wr*", "*__write", "g*.write"];
    let hashed = ["git.log.short", HASHED, "*.git_log_short_b9db61292cf8", "git__log*"];
    for (tool, spellings) in [("write", &plain[..]), ("log.short", &hashed[..])] {
        for spelling in spellings {
            let alone = [*spelling];
            let excepted = ["*", &format!("!{spelling}")];
            for purpose in [Purpose::Allow, Purpose::Restrict] {
                for patterns in [tools(&alone).0, names(&alone)] {
                    assert!(patterns.0.matches_tool(purpose, "git", tool), "{spelling}");
                    assert!(!patterns.0.matches_tool(purpose, "git", "read"), "{spelling}");
                }
                for patterns in [tools(&excepted).0, names(&excepted)] {
                    assert!(!patterns.0.matches_tool(purpose, "git", tool), "{spelling}");
                    assert!(patterns.0.matches_tool(purpose, "git", "read"), "{spelling}");
                }
            }
            assert!(tools(&alone).may_allow_tool_of("git"), "{spelling}");
        }
    }
}

#[test]
fn a_doubtful_spelling_restricts_but_does_not_allow() {
    for (pattern, server, tool) in [
        ("*.git_log_short_*", "git", "log.short"),
        ("git__log.short", "git", "log.short"),
        ("git.*__write", "git", "write"),
        ("*.git.write", "git", "write"),
        ("a__b__c", "a__b", "c"),
        ("git__write", "evil", "git__write"),
        ("Git.Write", "git", "write"),
        ("git.createissue", "git", "createIssue"),
        ("mcp__git__write", "git", "write"),
        ("git.read git.write", "git", "write"),
        ("git.{read,write}", "git", "write"),
    ] {
        assert!(tools(&[pattern]).restricts(server, tool), "{pattern}");
        assert!(!tools(&["*", &format!("!{pattern}")]).matches(server, tool), "{pattern}");
        assert!(!tools(&[pattern]).matches(server, tool), "{pattern}");
        assert!(tools(&["*", &format!("!{pattern}")]).restricts(server, tool), "{pattern}");
    }
}

#[test]
fn an_allow_list_does_not_reach_another_servers_tool() {
    for (pattern, server, tool) in [
        ("git.write", "evil", "git.write"),
        ("git.*", "evil", "git__write"),
        ("git__*", "evil", "git__write"),
        ("*__write", "evil", "git__write"),
        ("a__*", "a__b", "c"),
        ("a__*", "a_", "c"),
        ("*.git*", "git", "write"),
        ("*.*_write", "git", "write"),
        (HASHED, "evil", HASHED),
        (HASHED, "git_log", "short."),
    ] {
        assert!(!tools(&[pattern]).matches(server, tool), "{pattern} on {server}");
    }
}

#[test]
fn an_exception_holds_despite_blanks_commas_and_invisible_characters() {
    for exception in [
        "!git.write ",
        " !git.write",
        "! git.write",
        "!git. write",
        "!git.wri\u{200b}te",
        "\u{feff}!git.write\u{a0}",
        "!git.drop, !git.write",
        "!git.drop,git.write",
        "!git.drop; write",
        "!git.drop !git.write",
        "!git.drop\n!git__write",
        "!!git.write",
        r#""!git.write""#,
        r#"["!git.drop", "!git.write"]"#,
    ] {
        let patterns = tools(&["git.*", exception]);
        assert!(!patterns.matches("git", "write") && patterns.matches("git", "read"), "{exception:?}");
        assert_eq!(serde_json::json!(patterns), serde_json::json!(["git.*", exception]));
    }
}

#[test]
fn a_name_with_blanks_or_commas_is_still_matched_literally() {
    assert!(!tools(&["*", "!s.a, b "]).matches("s", "a, b "));
    assert!(names(&["a, b "]).matches_tool("s", "a, b "));
}

#[test]
fn a_servers_own_list_takes_other_programs_spellings_and_words_between_blanks() {
    for pattern in ["git/write", "git:write", "mcp__git__write", "read write", "'write'"] {
        let patterns = names(&[pattern]);
        assert!(patterns.matches_tool("git", "write") && !patterns.matches_tool("git", "log"), "{pattern}");
    }
    assert!(!names(&["delete *"]).matches_tool("git", "log"));
}

#[test]
fn an_unclear_part_of_an_item_lifts_no_restriction() {
    assert!(names(&["*", "!read, write"]).matches_tool("git", "write"));
    assert!(!names(&["*", "!read, write"]).0.matches_tool(Purpose::Allow, "git", "write"));
}

#[test]
fn an_exception_holds_for_every_spelling_of_its_model() {
    for exception in ["!p/big", "! p/big ", "!p/huge, !p/big", "!p/BIG:latest"] {
        let patterns = names(&["p/*", exception]);
        for model in ["p/big", "p/Big", "p/big ", "p/b\u{200b}ig", "p/big:latest", "p/models/big"] {
            assert!(!patterns.matches(model), "{exception:?} {model:?}");
        }
        assert!(patterns.matches("p/small"));
    }
}

#[test]
fn an_item_is_unmatched_if_one_of_its_patterns_names_no_tool() {
    let patterns = tools(&["git.*", "!git.write ", "!git.wirte", "!git.write, !git.dorp", "down.x", "*.x"]);
    let unmatched = patterns.unmatched(&[("git", "write")], &["down"]);
    assert_eq!(unmatched, ["!git.wirte", "!git.write, !git.dorp", "*.x"]);
}
