//! Finds the paths that a crate's code mentions, and follows each one to the file that defines it.

use std::{collections::BTreeMap, fmt};

use proc_macro2::{TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, ImplItem, Item, UseTree, parse::Parser};

/// Gives the text of a file, by its path relative to `src`.
type Files<'a> = &'a dyn Fn(&str) -> Option<String>;

#[derive(Default)]
pub struct Crate {
    /// The modules by their paths, of which the root's is empty.
    pub modules: BTreeMap<Vec<String>, Module>,
    pub mentions: Vec<Mention>,
}

pub struct Module {
    pub file: String,
    /// The path behind each imported name. An import inside a function counts for the whole module.
    imports: BTreeMap<String, Vec<String>>,
}

/// One path in the code.
pub struct Mention {
    module: Vec<String>,
    pub file: String,
    line: usize,
    pub path: Vec<String>,
    pub role: Role,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Role {
    Import,
    Reexport,
    Code,
    Macro { is_biased: bool },
    InherentImpl,
}

/// Where a path leads. A path into another crate ends in the last module that it passed through.
pub struct Target<'a> {
    pub file: &'a str,
    /// What remains of the path there, such as `Key::new` or `jiff::Timestamp::now`.
    pub rest: Vec<String>,
}

impl Crate {
    pub fn read(files: Files) -> Self {
        let mut source = Self::default();
        source.read_file(files, &[], "lib.rs");
        source
    }

    pub fn target(&self, mention: &Mention) -> Target<'_> {
        let module = &self.modules[&mention.module];
        match &mention.path[..] {
            // A lone word that was not imported is a local name, even if a child module has the same one.
            [word] if !module.imports.contains_key(word) => Target { file: &module.file, rest: mention.path.clone() },
            path => self.follow(&mention.module, path),
        }
    }

    fn follow(&self, from: &[String], path: &[String]) -> Target<'_> {
        let module = &self.modules[from];
        let here = Target { file: &module.file, rest: path.to_vec() };
        let [first, rest @ ..] = path else { return here };
        let child = [from, &path[..1]].concat();
        // `use anyhow::anyhow` must not be used to resolve its own first segment.
        let import =
            module.imports.get(first).filter(|import| import[0] != *first || self.modules.contains_key(&child));
        match (first.as_str(), import) {
            ("crate", _) => self.follow(&[], rest),
            ("self", _) => self.follow(from, rest),
            ("super", _) => self.follow(&from[..from.len() - 1], rest),
            // After `use sort::sort`, the name means the function at the end of a path, and the module elsewhere.
            _ if self.modules.contains_key(&child) && (import.is_none() || !rest.is_empty()) => {
                self.follow(&child, rest)
            }
            (_, Some(import)) => self.follow(from, &[import, rest].concat()),
            (_, None) => here,
        }
    }

    fn read_file(&mut self, files: Files, module: &[String], file: &str) {
        let text = files(file).unwrap_or_else(|| panic!("cannot read {file}"));
        let parsed = syn::parse_file(&text).unwrap_or_else(|error| panic!("cannot parse {file}: {error}"));
        self.read_items(files, module, file, parsed.items);
    }

    fn read_items(&mut self, files: Files, module: &[String], file: &str, items: Vec<Item>) {
        self.modules.insert(module.to_vec(), Module { file: file.into(), imports: BTreeMap::new() });
        for item in items.into_iter().filter(|item| !is_for_tests(item)) {
            match item {
                Item::Mod(child) => {
                    let path = [module, &[child.ident.to_string()]].concat();
                    match child.content {
                        Some((_, items)) => self.read_items(files, &path, file, items),
                        None => self.read_file(files, &path, &format!("{}.rs", path.join("/"))),
                    }
                }
                Item::Use(import) if !matches!(import.vis, syn::Visibility::Inherited) => {
                    self.read_import(module, Vec::new(), &import.tree, Role::Reexport);
                }
                Item::Impl(mut block) => {
                    if block.trait_.is_none() {
                        let tokens: Vec<_> =
                            block.self_ty.to_token_stream().into_iter().filter(|token| !is(token, "dyn")).collect();
                        self.mention(module, &tokens[0], split_path(&tokens).0, Role::InherentImpl);
                    }
                    block.items.retain(|item: &ImplItem| !is_for_tests(item));
                    self.read_tokens(module, block.to_token_stream());
                }
                item => self.read_tokens(module, item.to_token_stream()),
            }
        }
    }

    /// Code is read as tokens, because `syn` does not parse what is inside a macro or an attribute.
    fn read_tokens(&mut self, module: &[String], stream: TokenStream) {
        let tokens: Vec<_> = stream.into_iter().collect();
        let mut rest = &tokens[..];
        while let [first, after @ ..] = rest {
            rest = after;
            if is(first, "use")
                && let Some(end) = after.iter().position(|token| is(token, ";"))
                && let Ok(import) =
                    syn::parse2::<syn::ItemUse>([first].into_iter().chain(&after[..=end]).cloned().collect())
            {
                self.read_import(module, Vec::new(), &import.tree, Role::Import);
                rest = &after[end..];
            } else if let TokenTree::Group(group) = first {
                // `pub(in crate::operator)` depends on nothing.
                if !starts_with(group.stream(), "in") {
                    self.read_tokens(module, group.stream());
                }
            } else if let TokenTree::Ident(_) = first {
                let path;
                (path, rest) = split_path(&tokens[tokens.len() - after.len() - 1..]);
                let role = match rest {
                    [bang, TokenTree::Group(arguments), ..] if is(bang, "!") => {
                        Role::Macro { is_biased: starts_with(arguments.stream(), "biased") }
                    }
                    _ => Role::Code,
                };
                self.mention(module, first, path, role);
            }
        }
    }

    fn read_import(&mut self, module: &[String], mut path: Vec<String>, tree: &UseTree, role: Role) {
        let (last, rename) = match tree {
            UseTree::Path(step) => {
                path.push(step.ident.to_string());
                return self.read_import(module, path, &step.tree, role);
            }
            UseTree::Group(group) => {
                return group.items.iter().for_each(|tree| self.read_import(module, path.clone(), tree, role));
            }
            UseTree::Name(leaf) => (leaf.ident.to_string(), None),
            UseTree::Rename(leaf) => (leaf.ident.to_string(), Some(leaf.rename.to_string())),
            UseTree::Glob(_) => ("*".into(), None),
        };
        if last != "self" {
            path.push(last);
        }
        let name = rename.unwrap_or_else(|| path[path.len() - 1].clone());
        if name != "*" && name != "_" {
            self.modules.get_mut(module).unwrap().imports.insert(name, path.clone());
        }
        self.mention(module, tree, path, role);
    }

    fn mention(&mut self, module: &[String], place: &impl syn::spanned::Spanned, path: Vec<String>, role: Role) {
        let (file, line) = (self.modules[module].file.clone(), place.span().start().line);
        self.mentions.push(Mention { module: module.to_vec(), file, line, path, role });
    }
}

impl fmt::Display for Mention {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}:{}: `{}`", self.file, self.line, self.path.join("::"))
    }
}

/// Gives the path that `tokens` start with, and the tokens that follow it.
fn split_path(tokens: &[TokenTree]) -> (Vec<String>, &[TokenTree]) {
    let (mut path, mut rest) = (vec![tokens[0].to_string()], &tokens[1..]);
    while let [first, second, TokenTree::Ident(name), after @ ..] = rest
        && is(first, ":")
        && is(second, ":")
    {
        path.push(name.to_string());
        rest = after;
    }
    (path, rest)
}

fn is(token: &TokenTree, text: &str) -> bool {
    !matches!(token, TokenTree::Group(_)) && token.to_string() == text
}

fn starts_with(stream: TokenStream, text: &str) -> bool {
    stream.into_iter().next().is_some_and(|first| is(&first, text))
}

/// `syn` has no one way to get at any item's attributes, but they are always its first tokens.
fn is_for_tests(item: &impl ToTokens) -> bool {
    let leading = |input: syn::parse::ParseStream| {
        let attributes = Attribute::parse_outer(input)?;
        input.parse::<TokenStream>().map(|_| attributes)
    };
    let is_cfg_test = |attribute: &Attribute| {
        attribute.path().is_ident("cfg") && attribute.parse_args::<syn::Ident>().is_ok_and(|name| name == "test")
    };
    leading.parse2(item.to_token_stream()).is_ok_and(|attributes| attributes.iter().any(is_cfg_test))
}
