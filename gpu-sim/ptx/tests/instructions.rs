//! Every expected value here follows from the PTX manual's definitions, and none from running the interpreter.
#![allow(clippy::unwrap_used)]

use proptest::prelude::*;
use ptx_interpreter::{Device, Fault, Lanes, Launch, Machine, Module, Problem, Unit};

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

/// `%r0` is the thread and `%rd0` the address of its word. The body starts on line 15.
fn source(body: &str) -> String {
    format!(
        ".version 6.0\n.target sm_50\n.address_size 64\n.visible .entry k(\n.param .u64 k_0\n)\n{{\n\
         .reg .pred %p<4>;\n.reg .b32 %r<8>;\n.reg .b64 %rd<8>;\n.shared .align 16 .b8 slab[512];\n\
         mov.u32 %r0, %tid.x;\nmul.wide.u32 %rd0, %r0, 8;\nld.param.u64 %rd7, [k_0];\n{}\nret;\n}}\n",
        body.replace("; ", ";\n").replace(": ", ":\n")
    )
}

fn run(body: &str, threads: u32) -> Result<Vec<u64>, Fault> {
    run_module(&source(body), threads)
}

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
            "setp.ge.u32 %p1, 2, 2; setp.lt.u32 %p2, 2, 2; and.pred %p3, %p1, %p2; selp.u32 %r1, 1, 0, %p3",
            0,
        ),
        (
            "setp.le.u64 %p1, 2, 2; setp.ne.s32 %p2, 2, 2; or.pred %p3, %p1, %p2; selp.u32 %r1, 1, 0, %p3",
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
            "st.shared.v4.u32 [slab+16], {1, 2, 3, 4}; ld.shared.v2.u64 {%rd2, %rd3}, [slab+16]; mov.u64 %rd1, %rd3",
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
            "st.shared.u32 [%rd0], %r0; {barrier}xor.b64 %rd1, %rd0, 256; ld.shared.u32 %r1, [%rd1]; st.global.u32 [%rd0], %r1;"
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
    #![proptest_config(ProptestConfig { rng_seed: prop::test_runner::RngSeed::Fixed(1), failure_persistence: None, ..Default::default() })]

    /// With 12-bit factors the true result fits a double, so rounding it once is the reference.
    #[test]
    fn fma_rounds_once(a in -4096..4096i32, b in -4096..4096i32, c in -1_000_000..1_000_000i32) {
        let a = a as f32 * 1.25;
        let b = b as f32 * 0.75;
        let c = c as f32 / 64.0;
        let expected = (f64::from(a) * f64::from(b) + f64::from(c)) as f32;
        let statement = format!("fma.rn.f32 %r1, 0f{:08X}, 0f{:08X}, 0f{:08X}", a.to_bits(), b.to_bits(), c.to_bits());
        prop_assert_eq!(result(&statement), u64::from(expected.to_bits()));
    }

    #[test]
    fn a_damaged_module_is_read_or_refused_at_one_of_its_lines(at in 0..290usize, junk in r"[\[\]{}<>%@!;:,.0-9a-z\n é]{0,6}") {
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

/// One element of A is 3 and one of B is 5, at the same depth. The manual's figures say where their product lands.
#[test]
fn a_tensor_product_lands_where_the_manual_says() {
    let f16 = [0x4200_0000u32, 0x4500_0000];
    let bf16 = [0x4040_0000, 0x40A0_0000];
    let tf32 = [0x4040_0000, 0x40A0_0000];
    // The instruction, its numbers of outputs and of A's and B's registers, A's and B's lane and register, and D's.
    for (name, sizes, values, a, b, d) in [
        // Row 9 and column 3, at depths 13, 13, 6, 27, 27 and 5.
        (
            "m16n8k16.row.col.f32.f16.f16.f32",
            [4, 4, 2],
            f16,
            (6, 3),
            (14, 1),
            (5, 3),
        ),
        (
            "m16n8k16.row.col.f32.bf16.bf16.f32",
            [4, 4, 2],
            bf16,
            (6, 3),
            (14, 1),
            (5, 3),
        ),
        (
            "m16n8k8.row.col.f32.tf32.tf32.f32",
            [4, 4, 2],
            tf32,
            (6, 3),
            (14, 1),
            (5, 3),
        ),
        (
            "m16n8k32.row.col.s32.s8.s8.s32",
            [4, 4, 2],
            [3 << 24, 5 << 24],
            (6, 3),
            (14, 1),
            (5, 3),
        ),
        (
            "m16n8k32.row.col.f32.e4m3.e4m3.f32",
            [4, 4, 2],
            [0x44 << 24, 0x4A << 24],
            (6, 3),
            (14, 1),
            (5, 3),
        ),
        (
            "m16n8k8.row.col.f32.f16.f16.f32",
            [4, 2, 1],
            f16,
            (6, 1),
            (14, 0),
            (5, 3),
        ),
        // Row 1 and column 3; then row 6 and column 5 of the second product.
        (
            "m8n8k16.row.col.s32.s8.s8.s32",
            [2, 1, 1],
            [3, 5],
            (6, 0),
            (14, 0),
            (5, 1),
        ),
        (
            "m8n8k4.row.col.f32.f16.f16.f32",
            [8, 2, 2],
            f16,
            (22, 1),
            (21, 1),
            (20, 7),
        ),
    ] {
        let list = |first: usize, count: usize| {
            format!(
                "{{{}}}",
                (first..first + count)
                    .map(|it| format!("%r{it}"))
                    .collect::<Vec<_>>()
                    .join(",")
            )
        };
        let zeros: String = (1..24)
            .map(|register| format!("mov.u32 %r{register}, 0; "))
            .collect();
        let put = |(lane, register): (u32, usize), first: usize, value: u32| {
            format!(
                "setp.eq.s32 %p1, %r0, {lane}; @%p1 mov.u32 %r{}, {value}; ",
                first + register
            )
        };
        let outputs = list(1, sizes[0]);
        let inputs = put(a, 10, values[0]) + &put(b, 20, values[1]);
        let body = format!(
            "{zeros}{inputs}mma.sync.aligned.{name} {outputs}, {}, {}, {outputs}; st.global.u32 [%rd0], %r{};",
            list(10, sizes[1]),
            list(20, sizes[2]),
            1 + d.1
        );
        let text = source(&body).replace("%r<8>", "%r<24>");
        let mut wanted = [0; 32];
        wanted[d.0] = if name.contains("s8") {
            15
        } else {
            15f32.to_bits().into()
        };
        assert_eq!(on_ada(&text), wanted, "{name}");
    }
}

/// Row 1 of A and column 3 of B, at depth 2. No narrower type holds their product.
#[test]
fn an_fp64_tensor_product_lands_where_the_manual_says() {
    let a = 1_048_577f64.to_bits();
    let b = 2_097_151f64.to_bits();
    let text = source(&format!(
        "mov.u64 %rd1, 0; mov.u64 %rd2, 0; mov.u64 %rd3, 0; mov.u64 %rd4, 0; \
         setp.eq.s32 %p1, %r0, 6; @%p1 mov.u64 %rd3, {a}; setp.eq.s32 %p1, %r0, 14; @%p1 mov.u64 %rd4, {b}; \
         mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {{%rd1,%rd2}}, {{%rd3}}, {{%rd4}}, {{%rd1,%rd2}}; \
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
        .map(|it| it.unwrap().path())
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
