//! Each instruction of the interpreter. Every expected value follows from the PTX manual's
//! definitions, and none from running the interpreter.
#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use ptx_interpreter::{Device, Fault, Lanes, Launch, Machine, Module, Problem, Unit};

/// A sound card whose memory starts at address 0.
struct Flat(Vec<u8>);

impl Device for Flat {
    fn load(&mut self, address: u64, into: &mut [u8]) -> bool {
        self.0
            .get(address as usize..address as usize + into.len())
            .map(|cells| into.copy_from_slice(cells))
            .is_some()
    }
    fn store(&mut self, address: u64, bytes: &[u8]) -> bool {
        self.0
            .get_mut(address as usize..address as usize + bytes.len())
            .map(|cells| cells.copy_from_slice(bytes))
            .is_some()
    }
    fn distort(&mut self, _: Unit, _: &mut Lanes, _: u32) {}
}

/// After these 14 lines, `%r0` is the thread and `%rd0` the address of its word.
const PROLOGUE: &str = "\
.version 6.0
.target sm_50
.address_size 64
.visible .entry k(
.param .u64 k_0
)
{
.reg .pred %p<4>;
.reg .b32 %r<8>;
.reg .b64 %rd<8>;
.shared .align 16 .b8 slab[512];
mov.u32 %r0, %tid.x;
mul.wide.u32 %rd0, %r0, 8;
ld.param.u64 %rd7, [k_0];
";

/// A module whose one kernel has this body, with each statement and label on a line of its own.
fn source(body: &str) -> String {
    let body = body.replace("; ", ";\n").replace(": ", ":\n");
    format!("{PROLOGUE}{body}\nret;\n}}\n")
}

fn run(body: &str, threads: u32) -> Result<Vec<u64>, Fault> {
    run_module(&source(body), threads)
}

/// Runs one block of that many threads, and returns the word of each.
fn run_module(text: &str, threads: u32) -> Result<Vec<u64>, Fault> {
    let module = Module::parse(text).unwrap();
    let launch = Launch {
        kernel: &module.kernels[0],
        grid: [3, 4, 1],
        block: [threads, 1, 1],
        parameters: &[77],
    };
    let mut memory = Flat(vec![0; 8 * threads as usize]);
    Machine::default().run_block(&launch, 7, 21, &mut memory)?;
    Ok(memory
        .0
        .as_chunks()
        .0
        .iter()
        .map(|word| u64::from_le_bytes(*word))
        .collect())
}

/// What one thread has in `%r1`, or in `%rd1`, after the statement.
fn result(statement: &str) -> u64 {
    let store = if statement.contains("%rd1,") {
        "u64 [%rd0], %rd1"
    } else {
        "u32 [%rd0], %r1"
    };
    run(&format!("{statement}; st.global.{store};"), 1).unwrap()[0]
}

#[test]
fn arithmetic_at_its_edges() {
    for (statement, expected) in [
        ("add.s32 %r1, -1, 3", 2),
        ("add.s64 %rd1, 4294967295, 1", 1 << 32),
        ("sub.s32 %r1, 1, 2", 0xFFFF_FFFF),
        ("sub.s64 %rd1, 1, 2", u64::MAX),
        ("mul.lo.s32 %r1, -3, 5", 0xFFFF_FFF1),
        ("mul.lo.s64 %rd1, 4294967297, 4294967297", 0x2_0000_0001),
        ("mul.wide.u32 %rd1, -1, -1", 0xFFFF_FFFE_0000_0001),
        ("mad.lo.s32 %r1, 65536, 65537, 9", 0x1_0009),
        ("and.b32 %r1, 12, 10", 8),
        ("or.b32 %r1, 12, 10", 14),
        ("xor.b32 %r1, 12, 10", 6),
        ("and.b64 %rd1, -4, -6", !7),
        ("or.b64 %rd1, -4, -6", !1),
        ("xor.b64 %rd1, -4, 6", !5),
        ("not.b32 %r1, 1", 0xFFFF_FFFE),
        ("not.b64 %rd1, 1", !1),
        ("neg.s32 %r1, 2", 0xFFFF_FFFE),
        ("min.u32 %r1, -1, 7", 7),
        ("popc.b32 %r1, -2", 31),
        // 1.5 + 2, 1.5 * 2, and (1 + 2^-52)^2 - 1 less 2^-51, whose 2^-104 only a fused step keeps.
        (
            "add.rn.f64 %rd1, 0x3FF8000000000000, 0x4000000000000000",
            0x400C << 48,
        ),
        (
            "mul.rn.f64 %rd1, 0x3FF8000000000000, 0x4000000000000000",
            0x4008 << 48,
        ),
        (
            "fma.rn.f64 %rd1, 0x3FF0000000000001, 0x3FF0000000000001, 0xBFF0000000000002",
            0x3970 << 48,
        ),
        ("rcp.approx.ftz.f32 %r1, 0f40800000", 0x3E80_0001),
        ("rsqrt.approx.ftz.f32 %r1, 0f40800000", 0x3F00_0001),
        ("ex2.approx.ftz.f32 %r1, 0f40800000", 0x4180_0001),
        ("lg2.approx.ftz.f32 %r1, 0f40800000", 0x4000_0001),
        ("sin.approx.ftz.f32 %r1, 0f00000000", 0),
        ("cos.approx.ftz.f32 %r1, 0f00000000", 0x3F80_0001),
        ("shl.b32 %r1, 3, 31", 0x8000_0000),
        ("shl.b32 %r1, 3, 32", 0),
        ("shl.b64 %rd1, 3, 63", 1 << 63),
        ("shl.b64 %rd1, 3, 64", 0),
        ("shr.u32 %r1, -1, 28", 15),
        ("shr.u32 %r1, -1, 40", 0),
        ("shr.u64 %rd1, -1, 60", 15),
        ("shr.u64 %rd1, -1, 64", 0),
        ("shf.l.wrap.b32 %r1, 0xA0000000, 0x1234, 36", 0x1234A),
        ("shf.l.wrap.b32 %r1, 5, 6, 0", 6),
        ("bfe.u32 %r1, 0xABCD, 4, 8", 0xBC),
        ("bfe.u32 %r1, -1, 28, 8", 15),
        ("bfe.u32 %r1, -1, 4, 0", 0),
        ("bfi.b32 %r1, 0x1BC, 0xA00D, 4, 8", 0xABCD),
        ("bfi.b32 %r1, -1, 0, 28, 8", 0xF000_0000),
        ("bfi.b32 %r1, -1, 5, 4, 0", 5),
        ("cvt.u32.u64 %r1, 4294967298", 2),
        ("cvt.u64.u32 %rd1, -1", 0xFFFF_FFFF),
        ("cvta.to.global.u64 %rd1, %rd7", 77),
        // 1 + 2^-24 is a tie, and goes to the even neighbour.
        ("add.rn.f32 %r1, 0f3F800000, 0f33800000", 0x3F80_0000),
        ("add.rn.f32 %r1, 0f3F800001, 0f33800000", 0x3F80_0002),
        ("add.rn.f32 %r1, 0f7F800000, 0fFF800000", 0x7FFF_FFFF),
        ("mul.rn.f32 %r1, 0f00800000, 0f3F000000", 0x0040_0000),
        // (1 + 2^-23)^2 - (1 + 2^-22) is 2^-46, which only a fused operation keeps.
        (
            "fma.rn.f32 %r1, 0f3F800001, 0f3F800001, 0fBF800002",
            0x2880_0000,
        ),
        ("cvt.rn.f32.s32 %r1, -16777217", 0xCB80_0000),
        ("cvt.rzi.s32.f32 %r1, 0fC0300000", 0xFFFF_FFFE),
        ("cvt.rzi.s32.f32 %r1, 0f7F800000", 0x7FFF_FFFF),
        ("cvt.rzi.s32.f32 %r1, 0f7FFFFFFF", 0),
        ("setp.gt.u32 %p1, -1, 1; selp.b32 %r1, 5, 6, %p1", 5),
        (
            "setp.eq.s64 %p1, 4294967296, 0; selp.b64 %rd1, 5, 6, %p1",
            6,
        ),
        (
            "setp.ge.u32 %p1, 2, 2; setp.lt.u32 %p2, 2, 2; and.pred %p3, %p1, %p2; \
             selp.u32 %r1, 1, 0, %p3",
            0,
        ),
        (
            "setp.le.u64 %p1, 2, 2; setp.ne.s32 %p2, 2, 2; or.pred %p3, %p1, %p2; \
             selp.u32 %r1, 1, 0, %p3",
            1,
        ),
        (
            "st.shared.u64 [slab], -1; ld.shared.u32 %rd1, [slab]",
            0xFFFF_FFFF,
        ),
        ("mov.u32 %r1, %smid", 21),
        ("mov.u32 %r1, %ctaid.x", 1),
        ("mov.u32 %r1, %ctaid.y", 2),
        ("mov.u32 %r1, %nctaid.y", 4),
        (
            "st.shared.v4.u32 [slab+16], {1, 2, 3, 4}; ld.shared.v2.u64 {%rd2, %rd3}, [slab+16]; \
             mov.u64 %rd1, %rd3",
            4 << 32 | 3,
        ),
    ] {
        assert_eq!(result(statement), expected, "{statement}");
    }
}

#[test]
fn lanes_that_loop_differently_meet_again_for_a_shuffle() {
    let body = "mov.u32 %r1, 0; mov.u32 %r2, 0; top: setp.ge.u32 %p1, %r2, %r0; @!%p1 bra more; \
                shfl.sync.bfly.b32 %r3, %r1, 1, 31, -1; st.global.u32 [%rd0], %r3; ret; \
                more: add.s32 %r2, %r2, 1; add.s32 %r1, %r1, %r2; bra.uni top;";
    let triangle = |n: u64| n * (n + 1) / 2;
    assert_eq!(
        run(body, 64).unwrap(),
        (0..64)
            .map(|thread| triangle(thread ^ 1))
            .collect::<Vec<_>>()
    );
}

#[test]
fn a_barrier_orders_warps_and_shared_memory_starts_as_garbage() {
    let exchange = |barrier: &str| {
        let body = format!(
            "st.shared.u32 [%rd0], %r0; {barrier}xor.b64 %rd1, %rd0, 256; \
             ld.shared.u32 %r1, [%rd1]; st.global.u32 [%rd0], %r1;"
        );
        run(&body, 64).unwrap()
    };
    assert_eq!(
        exchange("bar.sync 0; "),
        (0..64).map(|thread| thread ^ 32).collect::<Vec<_>>()
    );
    assert!(exchange("").contains(&0xA5A5_A5A5));
}

#[test]
fn atomics_give_each_thread_its_own_turn() {
    let mut words = run(
        "atom.global.add.u32 %r1, [4], 3; st.global.u32 [%rd0], %r1;",
        40,
    )
    .unwrap();
    assert_eq!(words[0] >> 32, 120);
    words[0] &= 0xFFFF_FFFF;
    words.sort_unstable();
    assert_eq!(words, (0..40).map(|turn| 3 * turn).collect::<Vec<_>>());
}

#[test]
fn a_fault_names_its_line_and_thread() {
    let fault = |problem, thread| {
        Err(Fault {
            problem,
            line: 15,
            block: 7,
            thread,
        })
    };
    assert_eq!(
        run("st.global.u64 [%rd0+8], %rd0;", 40),
        fault(Problem::OutOfBounds(320), 39)
    );
    assert_eq!(
        run("ld.global.v2.u64 {%rd1, %rd2}, [%rd0];", 4),
        fault(Problem::Misaligned(8), 1)
    );
    assert_eq!(
        run("ld.shared.u32 %r1, [slab+512];", 1),
        fault(Problem::OutOfBounds(512), 0)
    );
    assert_eq!(
        run("shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;", 20),
        fault(Problem::Diverged, 0)
    );
    let split = "setp.lt.u32 %p1, %r0, 5; @%p1 bra other; bar.sync 0; ret; other: bar.sync 0;";
    assert_eq!(run(split, 32).unwrap_err().problem, Problem::Diverged);
}

#[test]
fn what_it_does_not_know_is_refused() {
    for statement in [
        "sin.approx.f32 %r1, %r2;",
        "add.s32 %r1, %r2;",
        "add.s32 %r1, %rd2, 1;",
        "add.s32 %r9, %r2, 1;",
        "mov.u32 %r1, %clock;",
        "setp.lt.s32 %p1, %r1, 0;",
        "ld.global.ca.u32 %r1, [%rd0];",
        "ld.local.u32 %r1, [%rd0];",
        "ld.param.u32 %r1, [k_0];",
        "bra nowhere;",
        ".local .b8 stack[8];",
    ] {
        assert_eq!(
            Module::parse(&source(statement))
                .err()
                .map(|error| error.line),
            Some(15),
            "{statement}"
        );
    }
    assert!(
        Module::parse(&source("shfl.sync.bfly.b32 %r1, %r0, 1, 31, -1;").replace("6.0", "5.0"))
            .is_err()
    );
    assert!(Module::parse(&source("").replace("sm_50", "sm_80")).is_err());
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: prop::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    /// With 12-bit factors the true result fits a double, so rounding it once is the reference.
    #[test]
    fn fma_rounds_once(a in -4096..4096i32, b in -4096..4096i32, c in -1_000_000..1_000_000i32) {
        let a = a as f32 * 1.25;
        let b = b as f32 * 0.75;
        let c = c as f32 / 64.0;
        let expected = (f64::from(a) * f64::from(b) + f64::from(c)) as f32;
        let operands = [a, b, c].map(|value| format!("0f{:08X}", value.to_bits()));
        let statement = format!("fma.rn.f32 %r1, {}", operands.join(", "));
        prop_assert_eq!(result(&statement), u64::from(expected.to_bits()));
    }

    #[test]
    fn a_damaged_module_is_read_or_refused_at_one_of_its_lines(
        at in 0..290usize,
        junk in r"[\[\]{}<>%@!;:,.0-9a-z\n é]{0,6}",
    ) {
        let mut text = source("@%p1 ld.global.v2.u64 {%rd1, %rd2}, [%rd0+8];");
        text.replace_range(at..at + 2, &junk);
        if let Err(error) = Module::parse(&text) {
            prop_assert!(error.line <= text.lines().count());
        }
    }
}

/// What a warp stores, with instructions that sm_50 has to refuse.
fn on_ada(text: &str) -> Vec<u64> {
    assert!(Module::parse(text).is_err(), "sm_50 took {text}");
    run_module(&text.replace("6.0", "8.4").replace("sm_50", "sm_89"), 32).unwrap()
}

/// Where a warp keeps one element of a matrix.
#[derive(Clone, Copy)]
struct Place {
    lane: usize,
    /// It counts among the registers of that matrix.
    register: usize,
}

fn place(lane: usize, register: usize) -> Place {
    Place { lane, register }
}

/// A product in which one element of A is 3 and one of B is 5, at the same depth.
#[derive(Clone, Copy)]
struct Product {
    /// How many registers a lane has of D, A and B.
    registers: [usize; 3],
    three: Place,
    five: Place,
    /// Where the manual's figures put the result.
    fifteen: Place,
}

impl Product {
    /// `three` and `five` are the bits of the registers that hold those elements.
    #[track_caller]
    fn check(self, shape_and_types: &str, three: u32, five: u32) {
        const FIRST_OF_D: usize = 1;
        const FIRST_OF_A: usize = 10;
        const FIRST_OF_B: usize = 20;
        let list = |first: usize, count: usize| {
            let names: Vec<_> = (first..first + count).map(|n| format!("%r{n}")).collect();
            format!("{{{}}}", names.join(","))
        };
        let put = |place: Place, first: usize, bits: u32| {
            let Place { lane, register } = place;
            let register = first + register;
            format!("setp.eq.s32 %p1, %r0, {lane}; @%p1 mov.u32 %r{register}, {bits}; ")
        };
        let [of_d, of_a, of_b] = self.registers;
        let d = list(FIRST_OF_D, of_d);
        let a = list(FIRST_OF_A, of_a);
        let b = list(FIRST_OF_B, of_b);

        let mut body: String = (1..24).map(|n| format!("mov.u32 %r{n}, 0; ")).collect();
        body += &put(self.three, FIRST_OF_A, three);
        body += &put(self.five, FIRST_OF_B, five);
        body += &format!("mma.sync.aligned.{shape_and_types} {d}, {a}, {b}, {d}; ");
        let result = FIRST_OF_D + self.fifteen.register;
        body += &format!("st.global.u32 [%rd0], %r{result};");

        let is_integer = shape_and_types.contains("s8");
        let fifteen = if is_integer { 15 } else { 15f32.to_bits() };
        let mut wanted = [0; 32];
        wanted[self.fifteen.lane] = fifteen.into();
        let text = source(&body).replace("%r<8>", "%r<24>");
        assert_eq!(on_ada(&text), wanted, "{shape_and_types}");
    }
}

#[test]
fn a_tensor_product_lands_where_the_manual_says() {
    const F16_THREE: u32 = 0x4200_0000;
    const F16_FIVE: u32 = 0x4500_0000;
    // The upper half of an fp32 is a bf16, so these serve for both bf16 and tf32.
    let three = 3f32.to_bits();
    let five = 5f32.to_bits();

    // Row 9 and column 3, at the depths 13, 13, 6, 27 and 27.
    let wide = Product {
        registers: [4, 4, 2],
        three: place(6, 3),
        five: place(14, 1),
        fifteen: place(5, 3),
    };
    wide.check("m16n8k16.row.col.f32.f16.f16.f32", F16_THREE, F16_FIVE);
    wide.check("m16n8k16.row.col.f32.bf16.bf16.f32", three, five);
    wide.check("m16n8k8.row.col.f32.tf32.tf32.f32", three, five);
    wide.check("m16n8k32.row.col.s32.s8.s8.s32", 3 << 24, 5 << 24);
    wide.check("m16n8k32.row.col.f32.e4m3.e4m3.f32", 0x44 << 24, 0x4A << 24);

    // Row 9 and column 3, at the depth 5.
    let shallow = Product {
        registers: [4, 2, 1],
        three: place(6, 1),
        five: place(14, 0),
        fifteen: place(5, 3),
    };
    shallow.check("m16n8k8.row.col.f32.f16.f16.f32", F16_THREE, F16_FIVE);

    // Row 1 and column 3.
    let small = Product {
        registers: [2, 1, 1],
        three: place(6, 0),
        five: place(14, 0),
        fifteen: place(5, 1),
    };
    small.check("m8n8k16.row.col.s32.s8.s8.s32", 3, 5);

    // Row 6 and column 5 of the second of Volta's four products.
    let volta = Product {
        registers: [8, 2, 2],
        three: place(22, 1),
        five: place(21, 1),
        fifteen: place(20, 7),
    };
    volta.check("m8n8k4.row.col.f32.f16.f16.f32", F16_THREE, F16_FIVE);
}

/// Row 1 of A and column 3 of B, at depth 2. No narrower type holds their product.
#[test]
fn an_fp64_tensor_product_lands_where_the_manual_says() {
    let a = 1_048_577f64.to_bits();
    let b = 2_097_151f64.to_bits();
    let text = source(&format!(
        "mov.u64 %rd1, 0; mov.u64 %rd2, 0; mov.u64 %rd3, 0; mov.u64 %rd4, 0; \
         setp.eq.s32 %p1, %r0, 6; @%p1 mov.u64 %rd3, {a}; \
         setp.eq.s32 %p1, %r0, 14; @%p1 mov.u64 %rd4, {b}; \
         mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 \
         {{%rd1,%rd2}}, {{%rd3}}, {{%rd4}}, {{%rd1,%rd2}}; \
         st.global.u64 [%rd0], %rd2;"
    ));
    let mut wanted = [0; 32];
    wanted[5] = 2_199_024_304_127f64.to_bits();
    assert_eq!(on_ada(&text), wanted);
}

#[test]
fn every_module_that_ships_is_understood() {
    let files: Vec<_> = std::fs::read_dir("../../stress-kernels/ptx")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    assert!(!files.is_empty());
    for file in files {
        assert_eq!(
            Module::parse(&std::fs::read_to_string(&file).unwrap()).err(),
            None,
            "{}",
            file.display()
        );
    }
}
