//! Keeps the tables of docs/settings.md equal to the plugin's own.

use nccl_net_braid::config::{INHERITED, TABLE};

const PAGE: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/../docs/settings.md");

/// Replaces the rows of the table that has these headings.
fn with_rows(page: &str, headings: &str, rows: impl Iterator<Item = String>) -> String {
    let (before, table) = page.split_once(headings).unwrap_or_else(|| panic!("no table has {headings}"));
    let (_, after) = table.split_once("\n\n").unwrap();
    let rule = "|---".repeat(headings.matches('|').count() - 1);
    format!("{before}{headings}\n{rule}|\n{}\n{after}", rows.collect::<String>())
}

/// Variables with the same meaning share a row.
fn inherited(honoured: bool) -> impl Iterator<Item = String> {
    INHERITED.chunk_by(|a, b| a.meaning == b.meaning).filter(move |it| it[0].is_honoured() == honoured).map(
        |group| {
            let names: Vec<_> = group.iter().map(|it| format!("`{}`", it.name)).collect();
            format!("| {} | {} |\n", names.join(", "), group[0].meaning)
        },
    )
}

#[test]
fn the_page_is_current() {
    let page = std::fs::read_to_string(PAGE).unwrap();
    let settings = TABLE
        .iter()
        .map(|it| format!("| `{}` | `{}` | {} | {} |\n", it.name, it.default, it.accepts, it.purpose));
    let fresh = with_rows(&page, "| Variable | Default | Accepts | Purpose |", settings);
    let fresh = with_rows(&fresh, "| Honoured | Meaning in Braid |", inherited(true));
    let fresh = with_rows(&fresh, "| Not needed | Why |", inherited(false));
    if std::env::var_os("UPDATE_DOCS").is_some() {
        std::fs::write(PAGE, fresh).unwrap();
    } else {
        assert!(
            page == fresh,
            "docs/settings.md is stale: UPDATE_DOCS=1 cargo test -p braid --test settings_page"
        );
    }
}
