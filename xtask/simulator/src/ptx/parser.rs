//! Builds a module's tree from its tokens.

use super::{
    Entry, Instruction, Module, Operand, Scope, Type, Variable,
    lexer::{self, Token},
};
use crate::Result;

struct Parser<'a> {
    tokens: Vec<Token<'a>>,
    at: usize,
}

pub(crate) fn parse(text: &str) -> Result<Module<'_>> {
    let mut parser = Parser { tokens: lexer::tokens(text), at: 0 };
    parser.module().map_err(|error| format!("line {}: {error}", parser.line()))
}

impl<'a> Parser<'a> {
    /// That of the last token that was taken.
    fn line(&self) -> usize {
        self.tokens.get(self.at.saturating_sub(1)).map_or(0, |token| token.line)
    }

    fn peek(&self) -> &'a str {
        self.tokens.get(self.at).map_or("", |token| token.text)
    }

    fn next(&mut self) -> Result<&'a str> {
        let text = self.peek();
        ensure!(!text.is_empty(), "the module ends early");
        self.at += 1;
        Ok(text)
    }

    fn eat(&mut self, text: &str) -> bool {
        let found = self.peek() == text;
        self.at += usize::from(found);
        found
    }

    fn expect(&mut self, text: &str) -> Result<()> {
        ensure!(self.eat(text), "`{}` stands where `{text}` should", self.peek());
        Ok(())
    }

    fn skip_past(&mut self, text: &str) -> Result<()> {
        while self.next()? != text {}
        Ok(())
    }

    /// Items with commas between them, and then `end`.
    fn list<T>(&mut self, end: &str, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.eat(end) {
            if !items.is_empty() {
                self.expect(",")?;
            }
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn module(&mut self) -> Result<Module<'a>> {
        let mut module = Module::default();
        while !self.peek().is_empty() {
            match self.next()? {
                ".version" | ".address_size" | "," => drop(self.next()?),
                ".target" => module.target = self.next()?,
                ".visible" | ".extern" | ".weak" => {}
                ".pragma" => self.skip_past(";")?,
                ".section" => self.skip_past("}")?,
                ".entry" => module.entries.push(self.entry()?),
                ".func" => self.skip_function()?,
                space @ (".shared" | ".global" | ".const") => {
                    module.variables.push(self.variable(space)?);
                    self.expect(";")?;
                }
                other => return Err(format!("`{other}` is not simulated")),
            }
        }
        Ok(module)
    }

    /// A call to it is what fails.
    fn skip_function(&mut self) -> Result<()> {
        let mut depth = 0;
        loop {
            match (self.next()?, depth) {
                (";", 0) | ("}", 1) => return Ok(()),
                ("{", _) => depth += 1,
                ("}", _) => depth -= 1,
                _ => {}
            }
        }
    }

    fn variable(&mut self, space: &'a str) -> Result<Variable<'a>> {
        let (mut alignment, mut element, mut points) = (1, 1, false);
        while let Some(word) = self.peek().strip_prefix('.') {
            self.at += 1;
            points |= word == "ptr";
            element = Type::parse(word).map_or(element, Type::bytes);
            if word == "align" {
                // After `.ptr`, it is the alignment of what the parameter points to.
                let number = self.integer()? as usize;
                alignment = if points { alignment } else { number };
            }
        }
        let (name, mut size, mut initial) = (self.next()?, Some(element), Vec::new());
        if self.eat("[") {
            size = self.list("]", Self::integer)?.first().map(|&count| count as usize * element);
        }
        if self.eat("=") {
            let values =
                if self.eat("{") { self.list("}", Self::integer)? } else { vec![self.integer()?] };
            initial.extend(values.iter().flat_map(|v| v.to_le_bytes().into_iter().take(element)));
        }
        Ok(Variable { name, space: &space[1..], alignment: alignment.max(element), size, initial })
    }

    fn entry(&mut self) -> Result<Entry<'a>> {
        let mut entry = Entry { name: self.next()?, ..Entry::default() };
        self.expect("(")?;
        entry.variables = self.list(")", |parser| {
            parser.expect(".param")?;
            parser.variable(".param")
        })?;
        while !self.eat("{") {
            let limit = self.next()?;
            ensure!(!limit.contains("cluster"), "clusters are not simulated");
            let mut product = self.integer()?;
            while self.eat(",") {
                product *= self.integer()?;
            }
            entry.limits.insert(limit, product);
        }
        self.scope(&mut entry, None)?;
        Ok(entry)
    }

    fn scope(&mut self, entry: &mut Entry<'a>, parent: Option<usize>) -> Result<()> {
        let scope = entry.scopes.len();
        entry.scopes.push(Scope { parent, ..Scope::default() });
        loop {
            match self.next()? {
                "}" => return Ok(()),
                ";" => {}
                "{" => self.scope(entry, Some(scope))?,
                ".pragma" => self.skip_past(";")?,
                ".reg" => self.registers(&mut entry.scopes[scope])?,
                ".param" => return Err("calls are not simulated: inline every function".into()),
                space @ (".shared" | ".local") => entry.variables.push(self.variable(space)?),
                label if self.eat(":") => {
                    if self.eat(".branchtargets") {
                        entry.scopes[scope].tables.insert(label, self.list(";", Self::next)?);
                    } else {
                        entry.scopes[scope].labels.insert(label, entry.instructions.len());
                    }
                }
                first => {
                    let guard = (first == "@").then(|| self.operand()).transpose()?;
                    let opcode = if guard.is_some() { self.next()? } else { first };
                    let (line, operands) = (self.line(), self.list(";", Self::operand)?);
                    entry.instructions.push(Instruction { line, scope, guard, opcode, operands });
                }
            }
        }
    }

    fn registers(&mut self, scope: &mut Scope<'a>) -> Result<()> {
        let word = self.next()?;
        let kind = word.strip_prefix('.').and_then(Type::parse);
        let kind = kind.ok_or_else(|| format!("registers of `{word}` are not simulated"))?;
        loop {
            let name = self.next()?;
            if self.eat("<") {
                self.skip_past(">")?;
                scope.families.insert(name, kind);
            } else {
                scope.registers.insert(name, kind);
            }
            if !self.eat(",") {
                return Ok(());
            }
        }
    }

    fn integer(&mut self) -> Result<u64> {
        match self.operand()? {
            Operand::Integer(value) | Operand::Bits(value) => Ok(value),
            other => Err(format!("{other:?} is not an integer")),
        }
    }

    fn operand(&mut self) -> Result<Operand<'a>> {
        let first = match self.next()? {
            "{" => Operand::List(self.list("}", Self::operand)?),
            "[" => Operand::Address(self.list("]", Self::operand)?),
            "!" => Operand::Not(self.next()?),
            "-" => match literal(self.next()?)? {
                Operand::Integer(value) => Operand::Integer(value.wrapping_neg()),
                Operand::Decimal(value) => Operand::Decimal(-value),
                other => return Err(format!("{other:?} cannot be negated")),
            },
            word if word.as_bytes()[0].is_ascii_digit() => literal(word)?,
            word => Operand::Name(word),
        };
        Ok(if self.eat("+") {
            Operand::Sum(Box::new(first), self.integer()?)
        } else if self.eat("|") {
            Operand::List(vec![first, self.operand()?])
        } else {
            first
        })
    }
}

fn literal(word: &str) -> Result<Operand<'static>> {
    let digits = word.trim_end_matches('U');
    let parsed = match digits.split_at_checked(2) {
        Some(("0f" | "0F" | "0d" | "0D", bits)) => u64::from_str_radix(bits, 16).map(Operand::Bits),
        Some(("0x" | "0X", digits)) => u64::from_str_radix(digits, 16).map(Operand::Integer),
        Some(("0b" | "0B", digits)) => u64::from_str_radix(digits, 2).map(Operand::Integer),
        _ if digits.starts_with('0') => u64::from_str_radix(digits, 8).map(Operand::Integer),
        _ => digits.parse().map(Operand::Integer),
    };
    let parsed = parsed.or_else(|_| word.parse().map(Operand::Decimal));
    parsed.map_err(|_| format!("`{word}` is not a number"))
}
