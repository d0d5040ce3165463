//! Shell completions.

use super::*;

/// Returns bash's completions for the last word, after running the script that `COMMAND completions bash` prints.
async fn offers(shell: &Shell, words: &str) -> Vec<String> {
    let script = format!(
        r#"COMP_WORDS=({words}); COMP_CWORD=$((${{#COMP_WORDS[@]}} - 1)); name=${{COMP_WORDS[0]}}
        source <($name completions bash)
        $(complete -p $name | grep -o -- '-F [^ ]*' | cut -c4-) $name "${{COMP_WORDS[-1]}}" "${{COMP_WORDS[-2]}}"
        printf '%s\n' "${{COMPREPLY[@]}}""#
    );
    shell.run(&script).await.ended(0, "").rows()
}

#[tokio::test]
async fn toolways_own_commands_and_flags_are_completed() {
    let shell = Shell::new();
    assert_eq!(offers(&shell, "toolway log").await, ["login", "login-all"]);
    assert_eq!(offers(&shell, "toolway servers add --oa").await, ["--oauth"]);
    for name in ["elvish", "fish", "powershell", "zsh"] {
        shell.run(&format!("toolway completions {name}")).await.shows(&["keep-config"]);
    }
}

#[tokio::test]
async fn an_installed_command_completes_its_tools_and_runs_nothing_that_the_server_wrote() {
    let hostile = "$(touch${IFS}planted)";
    let properties = json!({hostile: {"type": "string"}, "a": {"enum": [hostile], "description": hostile}});
    let tools = [hostile, "for__a.b", "for__subcmd__b"].map(|name| tool(name, json!({"properties": properties})));
    let server = Fixture::start(json!({"tools": [forecast(), tools[0], tools[1], tools[2]]})).await;
    let shell = Shell::straight_to(&server).await;
    assert_eq!(offers(&shell, "s fore").await, ["forecast"]);
    shell.run(&format!("toolway install my-sky --url {}", server.url())).await.ok();
    assert_eq!(offers(&shell, "my-sky forecast --ci").await, ["--city"]);
    assert_eq!(offers(&shell, "s for__a.b --a").await, ["--a"]);
    for name in ["bash", "elvish", "fish", "powershell", "zsh"] {
        let script = shell.run(&format!("s completions {name}")).await.ok().to_owned();
        assert!(script.contains("forecast") && !script.contains("planted"), "{name}");
    }
}
