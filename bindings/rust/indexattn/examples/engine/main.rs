//! A small engine: several requests over paged caches, chunked prefill mixed with decode, and drafts
//! that are rolled back when they are wrong.
//!
//!     cargo run --example engine           # or: cargo run --example engine -- cuda
//!
//! It must generate the same tokens as it does one row at a time with no drafts.

mod model;

use indexattn::{Context, Result};
use model::{hash, Batch, Model, MAX_ROWS, MAX_TOKENS, PAGES, PAGE_SIZE, REQUESTS, VOCABULARY};

const PROMPT_LENGTHS: [usize; REQUESTS] = [7, 100, 45, 70];
const NEW_TOKENS: usize = 24;
const DRAFTS: usize = 3;

#[derive(Default)]
struct Request {
    /// The prompt, then what was generated.
    tokens: Vec<usize>,
    /// The tokens that are still to be generated.
    left: usize,
    /// The tokens that are in the caches.
    cached: usize,
    pages: Vec<usize>,
    /// This step's rows are so many of `tokens`, and then the drafts.
    certain: usize,
    drafts: Vec<usize>,
}

impl Request {
    /// Takes or returns pages until there are just enough for `tokens`.
    fn resize(&mut self, free_pages: &mut Vec<usize>, tokens: usize) {
        let pages = (tokens + PAGE_SIZE - 1) / PAGE_SIZE;
        free_pages.extend(self.pages.drain(pages.min(self.pages.len())..).rev());
        self.pages.resize_with(pages, || free_pages.pop().expect("the pool holds every request"));
    }

    fn slot(&self, position: usize) -> i32 {
        let page = self.pages.get(position / PAGE_SIZE);
        page.map_or(-1, |page| (page * PAGE_SIZE + position % PAGE_SIZE) as i32)
    }
}

#[derive(Default)]
struct Engine {
    requests: Vec<Request>,
    free_pages: Vec<usize>,
    steps: usize,
    mixed_steps: usize,
    accepted: usize,
    rejected: usize,
}

impl Engine {
    fn generate(model: &mut Model, budget: usize, answers: Option<&Engine>) -> Result<Self> {
        let mut engine = Self { free_pages: (0..PAGES).collect(), ..Self::default() };
        for (b, length) in PROMPT_LENGTHS.into_iter().enumerate() {
            let token = |i: usize| hash((b << 16 | i) as u32) as usize % VOCABULARY;
            let tokens = (0..length).map(token).collect();
            engine.requests.push(Request { tokens, left: NEW_TOKENS, ..Request::default() });
        }
        while engine.requests.iter().any(|request| request.left > 0) {
            engine.schedule(budget, answers);
            let next = model.predict(&engine.batch())?;
            engine.accept(&next);
            engine.steps += 1;
        }
        Ok(engine)
    }

    /// Decoding requests get their rows first, and chunks of prompts fill what is left. The drafter
    /// is right about `answers`, except at every fifth position.
    fn schedule(&mut self, mut budget: usize, answers: Option<&Engine>) {
        let mut rows_by_phase = [0, 0];
        for decoding in [true, false] {
            let requests = self.requests.iter_mut().enumerate();
            for (b, request) in requests.filter(|(_, r)| (r.left < NEW_TOKENS) == decoding) {
                let known = request.tokens.len();
                request.certain =
                    if request.left > 0 { budget.min(known - request.cached) } else { 0 };
                request.drafts.clear();
                if let Some(answers) = answers.filter(|_| decoding && request.certain > 0) {
                    let count = DRAFTS.min(request.left - 1).min(budget - request.certain);
                    let right = &answers.requests[b].tokens;
                    let draft = |i: usize| (right[i] + usize::from(i % 5 == 0)) % VOCABULARY;
                    request.drafts.extend((known..known + count).map(draft));
                }
                let rows = request.certain + request.drafts.len();
                budget -= rows;
                rows_by_phase[usize::from(decoding)] += rows;
            }
        }
        self.mixed_steps += usize::from(!rows_by_phase.contains(&0));
    }

    fn batch(&mut self) -> Batch {
        let mut batch = Batch::default();
        for request in &mut self.requests {
            let rows = request.certain + request.drafts.len();
            let positions = request.cached..request.cached + rows;
            request.resize(&mut self.free_pages, positions.end);
            batch.seq_lens.push(positions.end as i32);
            batch.extend_lens.push(rows as i32);
            batch.req_to_token.extend((0..MAX_TOKENS).map(|i| request.slot(i)));
            batch.tokens.extend(&request.tokens[request.cached..][..request.certain]);
            batch.tokens.extend(&request.drafts);
            batch.slots.extend(positions.clone().map(|i| request.slot(i)));
            batch.positions.extend(positions);
        }
        batch
    }

    /// Keeps the drafts that the model agrees with, and its own token after them. Rollback only
    /// lowers `cached`: what a wrong draft stored lies past every length until it is overwritten.
    fn accept(&mut self, mut next: &[usize]) {
        for request in &mut self.requests {
            let own;
            (own, next) = next.split_at(request.certain + request.drafts.len());
            request.cached += request.certain;
            if request.certain > 0 && request.cached == request.tokens.len() {
                let chosen = &own[request.certain - 1..];
                let right = request.drafts.iter().zip(chosen).take_while(|(a, b)| a == b).count();
                request.tokens.extend(&chosen[..=right]);
                request.cached += right;
                request.left -= right + 1;
                self.accepted += right;
                self.rejected += request.drafts.len() - right;
            }
            if request.left == 0 {
                request.cached = 0;
            }
            request.resize(&mut self.free_pages, request.cached);
        }
    }
}

fn main() -> Result<()> {
    let on_gpu = std::env::args().nth(1).is_some_and(|device| device == "cuda");
    let mut model = Model::new(&if on_gpu { Context::cuda(0)? } else { Context::cpu()? })?;
    let plain = Engine::generate(&mut model, 1, None)?;
    let batched = Engine::generate(&mut model, MAX_ROWS, Some(&plain))?;

    for (b, request) in batched.requests.iter().enumerate() {
        let words: Vec<_> =
            request.tokens[PROMPT_LENGTHS[b]..].iter().map(usize::to_string).collect();
        println!("request {b}: {}", words.join(" "));
        assert_eq!(
            request.tokens, plain.requests[b].tokens,
            "one row at a time gives other tokens"
        );
    }
    let Engine { steps, mixed_steps, accepted, rejected, .. } = batched;
    println!(
        "{steps} steps ({mixed_steps} mixed) gave the tokens of {}; {accepted} drafts accepted, \
         {rejected} rolled back",
        plain.steps
    );
    Ok(())
}
