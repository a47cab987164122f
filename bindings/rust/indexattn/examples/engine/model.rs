//! One attention layer. A hash of each token and its position stands in for the projections, and
//! the largest of the output's first numbers is the next token.

use indexattn::operators::{
    BatchMetadata, CacheFormat, IndexFormat, IndexKey, IndexQuery, IndexSelect, KvStore,
    SparseAttention,
};
use indexattn::{index_page_bytes, kv_row_bytes};
use indexattn::{Bf16, Buffer, Context, Fp8, OwnedBuffer, OwnedStream, Result, Stream};

pub const VOCABULARY: usize = 64;
pub const REQUESTS: usize = 4;
pub const MAX_TOKENS: usize = 128;
pub const MAX_ROWS: usize = 48;
pub const PAGE_SIZE: usize = 16;
pub const PAGES: usize = 24;

const HEADS: usize = 16;
const VALUE_DIM: usize = 512;
const ROPE_DIM: usize = 64;
const KEY_DIM: usize = VALUE_DIM + ROPE_DIM;
const INDEX_HEADS: usize = 32;
const INDEX_DIM: usize = 128;
const K: usize = 32;
const TABLE_WIDTH: usize = MAX_TOKENS / PAGE_SIZE;

/// The columns of one fused projection: the query, the KV row, and the indexer's three inputs.
const PROJECTED: usize = (HEADS + 1) * KEY_DIM + (1 + INDEX_HEADS) * INDEX_DIM + INDEX_HEADS;

pub fn hash(x: u32) -> u32 {
    let mix = |x: u32| (x ^ x >> 16).wrapping_mul(0x45d_9f3b);
    let x = mix(mix(x));
    x ^ x >> 16
}

/// One step's rows, which follow each other request by request.
#[derive(Default)]
pub struct Batch {
    pub seq_lens: Vec<i32>,
    pub extend_lens: Vec<i32>,
    /// \[REQUESTS, MAX_TOKENS\].
    pub req_to_token: Vec<i32>,
    pub tokens: Vec<usize>,
    pub positions: Vec<usize>,
    pub slots: Vec<i32>,
}

impl Batch {
    fn project(&self) -> Vec<Bf16> {
        let rows = self.positions.iter().zip(&self.tokens);
        let seeds = rows.map(|(position, token)| hash((position * VOCABULARY + token) as u32));
        // A bfloat16 of either sign, between 0.25 and 1.
        let number = |seed: u32, i| Bf16(0x3e80 + (hash(seed.wrapping_add(i)) & 0x80ff) as u16);
        seeds.flat_map(|seed| (0..PROJECTED as u32).map(move |i| number(seed, i))).collect()
    }
}

/// The caches, and every other buffer at the size of the largest step.
pub struct Model {
    stream: OwnedStream,
    index_cache: OwnedBuffer<u8>,
    kv_cache: OwnedBuffer<u8>,
    seq_lens: OwnedBuffer<i32>,
    extend_lens: OwnedBuffer<i32>,
    req_to_token: OwnedBuffer<i32>,
    page_table: OwnedBuffer<i32>,
    projected: OwnedBuffer<Bf16>,
    slots: OwnedBuffer<i32>,
    row_lens: OwnedBuffer<i32>,
    row_requests: OwnedBuffer<i32>,
    codes: OwnedBuffer<Fp8>,
    weights: OwnedBuffer<f32>,
    selected: OwnedBuffer<i32>,
    out: OwnedBuffer<Bf16>,
}

impl Model {
    pub fn new(context: &Context) -> Result<Self> {
        let page_bytes = index_page_bytes(IndexFormat::Fp8, INDEX_DIM, PAGE_SIZE)?;
        let row_bytes = kv_row_bytes(CacheFormat::Fp8Blocks, VALUE_DIM, ROPE_DIM)?;
        Ok(Self {
            stream: Stream::new(context)?,
            index_cache: Buffer::zeros(context, PAGES * page_bytes)?,
            kv_cache: Buffer::zeros(context, PAGES * PAGE_SIZE * row_bytes)?,
            seq_lens: Buffer::zeros(context, REQUESTS)?,
            extend_lens: Buffer::zeros(context, REQUESTS)?,
            req_to_token: Buffer::zeros(context, REQUESTS * MAX_TOKENS)?,
            page_table: Buffer::zeros(context, REQUESTS * TABLE_WIDTH)?,
            projected: Buffer::zeros(context, MAX_ROWS * PROJECTED)?,
            slots: Buffer::zeros(context, MAX_ROWS)?,
            row_lens: Buffer::zeros(context, MAX_ROWS)?,
            row_requests: Buffer::zeros(context, MAX_ROWS)?,
            codes: Buffer::zeros(context, MAX_ROWS * INDEX_HEADS * INDEX_DIM)?,
            weights: Buffer::zeros(context, MAX_ROWS * INDEX_HEADS)?,
            selected: Buffer::zeros(context, MAX_ROWS * K)?,
            out: Buffer::zeros(context, MAX_ROWS * HEADS * VALUE_DIM)?,
        })
    }

    /// The token that follows each row.
    pub fn predict(&mut self, batch: &Batch) -> Result<Vec<usize>> {
        self.seq_lens.copy_from(&batch.seq_lens)?;
        self.extend_lens.copy_from(&batch.extend_lens)?;
        self.req_to_token.copy_from(&batch.req_to_token)?;
        self.slots.copy_at(0, &batch.slots)?;
        self.projected.copy_at(0, &batch.project())?;
        self.run_layer(batch.slots.len())?;
        let best = |row: &[Bf16]| {
            let better = |best: usize, i: usize| row[i].to_f32() > row[best].to_f32();
            (1..VOCABULARY).fold(0, |best, i| if better(best, i) { i } else { best })
        };
        Ok(self.out.to_vec()?.chunks(HEADS * VALUE_DIM).take(batch.slots.len()).map(best).collect())
    }

    /// Stores come first, so that each row sees its own token and those before it in the step.
    fn run_layer(&mut self, rows: usize) -> Result<()> {
        let page_bytes = self.index_cache.len() / PAGES;
        let row_bytes = self.kv_cache.len() / (PAGES * PAGE_SIZE);
        self.stream.scope(|scope| {
            // The step's rows of a buffer, each with the given shape.
            macro_rules! rows_of {
                ($buffer:ident $(, $size:expr)*) => {
                    scope.write(&mut self.$buffer, &[MAX_ROWS $(, $size)*])?.narrow(0, 0..rows)?
                };
            }
            let (projected, mut end) = (rows_of!(projected, PROJECTED), 0);
            let mut next_columns = |shape: &[usize]| {
                let start = end;
                end += shape[1..].iter().product::<usize>();
                projected.view().narrow(1, start..end)?.reshape(shape)
            };
            let query = next_columns(&[rows, HEADS, KEY_DIM])?;
            let latent = next_columns(&[rows, VALUE_DIM])?;
            let rope_key = next_columns(&[rows, ROPE_DIM])?;
            let index_key = next_columns(&[rows, INDEX_DIM])?;
            let index_query = next_columns(&[rows, INDEX_HEADS, INDEX_DIM])?;
            let head_weights = next_columns(&[rows, INDEX_HEADS])?;

            let (mut row_lens, mut row_requests) = (rows_of!(row_lens), rows_of!(row_requests));
            let mut page_table = scope.write(&mut self.page_table, &[REQUESTS, TABLE_WIDTH])?;
            scope.run(
                BatchMetadata::new(&scope.read(&self.seq_lens, &[REQUESTS])?)
                    .extend_lens(&scope.read(&self.extend_lens, &[REQUESTS])?)
                    .req_to_token(&scope.read(&self.req_to_token, &[REQUESTS, MAX_TOKENS])?)
                    .page_size(PAGE_SIZE)
                    .row_lens(&mut row_lens)
                    .row_requests(&mut row_requests)
                    .page_table(&mut page_table),
            )?;

            let slots = rows_of!(slots);
            let mut index_cache = scope.write(&mut self.index_cache, &[PAGES, page_bytes])?;
            let mut kv_cache = scope.write(&mut self.kv_cache, &[PAGES, PAGE_SIZE, row_bytes])?;
            scope.run(IndexKey::new(&index_key).slots(&slots).cache(&mut index_cache))?;
            scope.run(KvStore::new(&latent, &slots, &mut kv_cache).rope_key(&rope_key))?;

            let mut codes = rows_of!(codes, INDEX_HEADS, INDEX_DIM);
            let (mut weights, mut selected) =
                (rows_of!(weights, INDEX_HEADS), rows_of!(selected, K));
            scope.run(
                IndexQuery::new(&index_query, &head_weights, 1.0 / 64.0)
                    .codes(&mut codes)
                    .weights(&mut weights),
            )?;
            scope.run(
                IndexSelect::new(&codes, &weights, &row_lens, K)
                    .cache(&index_cache)
                    .page_table(&page_table)
                    .row_requests(&row_requests)
                    .slots(&mut selected),
            )?;

            // batch_invariant gives a row the same bytes in any batch, so drafts cannot change the
            // text.
            let mut out = rows_of!(out, HEADS, VALUE_DIM);
            scope.run(
                SparseAttention::new(&query, &kv_cache, &selected, 0.125, VALUE_DIM, &mut out)
                    .batch_invariant(true),
            )
        })
    }
}
