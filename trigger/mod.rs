// SPDX-License-Identifier: GPL-2.0

//! Triggers: addresses and events at which the kernel itself acts on a trace.

mod code;
mod rule;
mod user;

use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    }, //
};

use crate::{
    common::{
        refusal::{
            ensure,
            ensure_field, //
        },
        Outcome,
        Refusal, //
    },
    sys::{
        hotplug::HotplugState,
        memory::CHARGED,
        perf::Breakpoint,
        probe::{
            Place,
            Probe, //
        },
        task,
        task_hook::{
            self,
            Event,
            Order,
            TaskHook, //
        },
        uapi::{
            self,
            trigger_add, //
        }, //
    }, //
};
pub(crate) use rule::Context;
use rule::{
    Hit,
    Rule, //
};

const LAST_SIGNAL: u64 = 64;

/// What delivers a trigger's hits, until it is dropped.
#[expect(dead_code)]
enum Source {
    Breakpoint(Breakpoint),
    CallTimer(user::CallTimer),
    Code(code::Watch),
    Probe(Probe),
    Hook(TaskHook),
}

pub(crate) struct Trigger {
    source: Source,
    rule: Arc<Rule>,
}

impl Trigger {
    /// Arms the trigger that `request` describes. CPU hotplug must not be locked.
    pub(crate) fn new(
        request: &trigger_add,
        context: Context,
        hotplug: &Arc<HotplugState>,
    ) -> Outcome<Self> {
        check(request, &context)?;
        context.pt.session().expect_events()?;
        let rule = Rule {
            request: *request,
            context,
            fired: Atomic::new(0),
            missed: Atomic::new(0),
        };
        let rule = Arc::new(rule, CHARGED)?;

        let source = match request.kind {
            uapi::ON_USER_ADDRESS if !rule.watches_calls() => {
                user::on_address(hotplug, &rule).map(Source::Breakpoint)
            }
            uapi::ON_USER_ADDRESS => user::CallTimer::new(hotplug, &rule).map(Source::CallTimer),
            uapi::ON_KERNEL_ADDRESS => in_kernel(rule.clone()).map(Source::Probe),
            uapi::ON_CODE => code::Watch::new(&rule).map(Source::Code),
            _ => on_event(rule.clone()).map(Source::Hook),
        };
        let source = source.map_err(|error| match error {
            ENOMEM => error.into(),
            ENOSPC => Refusal::new(uapi::REASON_DEBUG_REGISTERS),
            EOPNOTSUPP => Refusal::new(uapi::REASON_FEATURE).with(uapi::FEATURE_KERNEL_TRIGGER),
            _ if request.kind == uapi::ON_CODE => {
                Refusal::new(uapi::REASON_FEATURE).with(uapi::FEATURE_KERNEL_TRIGGER)
            }
            _ => Refusal::new(uapi::REASON_ADDRESS),
        })?;
        Ok(Self { source, rule })
    }

    pub(crate) fn id(&self) -> u32 {
        self.rule.request.id
    }

    /// Removes the trigger, and returns how often it fired and missed.
    pub(crate) fn disarm(self) -> (u64, u64) {
        if let Source::Probe(probe) = &self.source {
            self.rule.missed.add(probe.missed(), Relaxed);
        }
        drop(self.source);
        (
            self.rule.fired.load(Relaxed),
            self.rule.missed.load(Relaxed),
        )
    }
}

fn check(request: &trigger_add, context: &Context) -> Outcome {
    let is_known = matches!(
        request.kind,
        0..=uapi::ON_EXEC | uapi::ON_CODE | uapi::ON_FAULT
    );
    ensure_field!(is_known, trigger_add, kind);
    let last_action = match request.kind {
        uapi::ON_CODE => uapi::DO_NOTHING,
        _ => uapi::DO_SAVE_LBR,
    };
    ensure_field!(request.action <= last_action, trigger_add, action);
    let has_address = request.kind <= uapi::ON_KERNEL_ADDRESS;
    let is_argument_sound = match request.kind {
        uapi::ON_SIGNAL => (1..=LAST_SIGNAL).contains(&request.argument),
        _ => has_address || request.argument == 0,
    };
    ensure_field!(is_argument_sound, trigger_add, argument);
    ensure_field!(
        has_address || request.slower_than == 0,
        trigger_add,
        slower_than
    );
    check_registers(request, has_address)?;

    let target = context.target.as_ref();
    if request.kind == uapi::ON_KERNEL_ADDRESS {
        ensure!(!task::forbids_kernel_probes(), uapi::REASON_LOCKDOWN);
    } else if request.kind != uapi::ON_CODE {
        ensure!(target.is_some(), uapi::REASON_NO_TARGET);
    }
    ensure!(
        request.header.flags & uapi::TRIGGER_HOLD == 0 || target.is_some_and(|t| t.may_hold()),
        uapi::REASON_NO_TARGET
    );
    ensure!(!has_address || request.argument != 0, uapi::REASON_ADDRESS);
    Ok(())
}

fn check_registers(request: &trigger_add, has_address: bool) -> Outcome {
    let wants_result = request.header.flags & uapi::TRIGGER_RESULT != 0;
    ensure!(
        has_address || !wants_result,
        uapi::REASON_FLAGS,
        uapi::TRIGGER_RESULT
    );
    let (first, last) = (request.first_result as i64, request.last_result as i64);
    ensure_field!(wants_result || first == 0, trigger_add, first_result);
    ensure_field!(
        first <= last && (wants_result || last == 0),
        trigger_add,
        last_result
    );

    let last_register = match request.kind {
        uapi::ON_USER_ADDRESS => uapi::REGISTER_R15,
        _ => uapi::REGISTER_NONE,
    };
    ensure_field!(request.reg <= last_register, trigger_add, reg);
    let may_switch =
        request.reg != uapi::REGISTER_NONE && (wants_result || request.slower_than != 0);
    ensure_field!(
        may_switch || request.switch_address == 0,
        trigger_add,
        switch_address
    );
    ensure_field!(request.reserved == 0, trigger_add, reserved);
    Ok(())
}

fn in_kernel(rule: Arc<Rule>) -> Result<Probe> {
    let address = rule.request.argument;
    let place = match rule.watches_calls() {
        true => Place::Return(address),
        false => Place::Address(address),
    };
    Probe::new(place, move |local, probed| {
        if rule.context.cpus.contains(local.cpu()) && rule.concerns_current() {
            let hit = Hit {
                argument: address,
                duration: probed.duration,
                value: if rule.wants_result() { probed.value } else { 0 },
                frozen: probed.frozen,
                ..Hit::default()
            };
            rule.hit(local, hit);
        }
    })
}

fn on_event(rule: Arc<Rule>) -> Result<TaskHook> {
    // An exit must be seen while the task is still followed, and an exec once it already is.
    let (sources, order): (&[_], _) = match rule.request.kind {
        uapi::ON_EXIT => (&[task_hook::Source::Exit], Order::Early),
        uapi::ON_EXEC => (&[task_hook::Source::Exec], Order::Late),
        _ => (&[task_hook::Source::Signal], Order::Early),
    };
    TaskHook::new(sources, order, move |local, event| {
        let request = &rule.request;
        let mut hit = Hit::default();
        let is_hit = match event {
            Event::Signal(signal) => {
                (hit.argument, hit.value) = (signal.number.into(), signal.fault_address);
                hit.signal = signal;
                match request.kind {
                    uapi::ON_FATAL_SIGNAL => signal.is_fatal,
                    uapi::ON_FAULT => signal.is_fault,
                    _ => hit.argument == request.argument,
                }
            }
            Event::Exit { status } => {
                hit.argument = status.into();
                true
            }
            _ => true,
        };
        if is_hit && rule.concerns_current() {
            rule.hit(local, hit);
        }
    })
}
