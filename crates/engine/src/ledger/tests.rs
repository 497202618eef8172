use std::pin::{Pin, pin};
use std::task::{Context, Poll, Waker};

use super::*;

const MIB: u64 = 1 << 20;

fn poll<T>(future: Pin<&mut impl Future<Output = T>>) -> Option<T> {
    match future.poll(&mut Context::from_waker(Waker::noop())) {
        Poll::Ready(value) => Some(value),
        Poll::Pending => None,
    }
}

async fn reserve(ledger: &Arc<Ledger>, bytes: u64) -> Result<Reservation, Shortage> {
    let mut reservation = ledger.reservation();
    reservation.reserve_when_free(bytes).await?;
    reservation.granted().await;
    Ok(reservation)
}

/// What the engine is told to leave free, if that changes.
fn rebalance(share: &Share) -> Option<u64> {
    share.rebalance(Err).err()
}

/// An idle engine in a budget of 1,000 MiB, if it fits.
fn engine(ledger: &Arc<Ledger>, [least, busy, weights]: [u64; 3]) -> Option<Share> {
    let share = Share::open(ledger, 1000 * MIB, 40 * MIB);
    let [working, least, busy, most, weights] = [40, least, busy, 960, weights].map(|it| it * MIB);
    let fits = share.try_plan(Demand { working, least, busy, most, weights });
    (fits && share.claim(least)).then_some(share).inspect(|it| it.rest(0))
}

/// Returns what each is then allowed, in MiB.
fn settle<const N: usize>(shares: [&Share; N]) -> [u64; N] {
    (0..2).for_each(|_| shares.iter().for_each(|it| _ = rebalance(it)));
    let book = shares[0].ledger().book.borrow();
    std::array::from_fn(|at| book.engines[at].allowed / MIB)
}

#[test]
fn a_reservation_beyond_the_working_memory_waits_for_the_engine_and_frees_itself() {
    let (share, (wake, woken)) = (Share::alone(20 * MIB, 80 * MIB), std::sync::mpsc::channel());
    share.set_waker(move || wake.send(()).unwrap());
    let small = poll(pin!(reserve(share.ledger(), 10 * MIB))).unwrap().unwrap();
    assert!(woken.try_recv().is_err() && rebalance(&share).is_none());

    let mut large = pin!(reserve(share.ledger(), 50 * MIB));
    assert!(poll(large.as_mut()).is_none() && woken.try_recv().is_ok());
    assert_eq!(rebalance(&share), Some(44 * MIB));
    drop((poll(large).unwrap().unwrap(), small));
    assert_eq!((rebalance(&share), share.ledger().balance().reserved), (Some(0), 0));
}

#[test]
fn what_does_not_fit_now_waits_and_what_never_will_is_refused() {
    let ledger = Ledger::new(20 * MIB);
    let first = poll(pin!(reserve(&ledger, 16 * MIB))).unwrap().unwrap();
    let mut second = pin!(reserve(&ledger, MIB));
    assert!(poll(second.as_mut()).is_none());
    assert_eq!(ledger.reservation().reserve_urgent(4 * MIB), Ok(()));
    assert_eq!(ledger.reservation().reserve_urgent(5 * MIB), Err(Shortage::Busy));
    let refusal = Shortage::TooLarge { needed: 17 * MIB, most: 16 * MIB };
    assert_eq!(poll(pin!(reserve(&ledger, 17 * MIB))).unwrap().err(), Some(refusal));
    drop(first);
    assert_eq!(poll(second).unwrap().unwrap().bytes(), MIB);
}

#[test]
fn nothing_is_granted_during_a_load_that_its_plan_does_not_know_of() {
    let ledger = Ledger::new(1000 * MIB);
    let _download = poll(pin!(reserve(&ledger, 100 * MIB))).unwrap().unwrap();
    let share = Share::open(&ledger, 1000 * MIB, 120 * MIB);
    assert!(share.claim(880 * MIB));
    let mut preview = pin!(reserve(&ledger, 100 * MIB));
    assert!(poll(preview.as_mut()).is_none());
    share.rest(0);
    assert!(poll(preview).unwrap().is_ok());
}

#[test]
fn a_small_model_takes_weights_from_a_large_one_and_leaves_it_its_prompts() {
    let ledger = Ledger::new(0);
    let chat = engine(&ledger, [100, 800, 5000]).unwrap();
    assert!(chat.claim(800 * MIB));
    chat.rest(300 * MIB);
    assert_eq!(settle([&chat]), [960]);

    let small = engine(&ledger, [20, 700, 100]).unwrap();
    assert!(small.claim(50 * MIB) && !chat.must_release());
    assert!(rebalance(&small).is_some() && !small.has_floor());
    assert_eq!((settle([&chat, &small]), small.has_floor()), ([804, 150], true));

    // The next turn has the weights back.
    small.rest(0);
    assert!(chat.claim(800 * MIB));
    assert_eq!(settle([&chat, &small]), [934, 20]);
    assert!(engine(&ledger, [140, 200, 10]).is_none());
}

#[test]
fn claims_that_do_not_fit_together_take_turns_and_prompts_go_only_if_that_helps() {
    let ledger = Ledger::new(0);
    let [first, second, third] = [(); 3].map(|()| engine(&ledger, [50, 800, 100]).unwrap());
    assert!(third.claim(100 * MIB));
    third.rest(50 * MIB);
    assert!(first.claim(700 * MIB) && !second.claim(800 * MIB));
    assert!(!third.must_release() && !first.claim(700 * MIB), "the second is next");

    first.rest(200 * MIB);
    for holder in [&third, &first] {
        assert!(!second.claim(800 * MIB) && holder.must_release());
        holder.rest(0);
    }
    assert!(second.claim(800 * MIB) && !first.claim(700 * MIB));
}

#[test]
fn whatever_happens_all_adds_up_and_stays_within_the_budget() {
    let (ledger, mut draw) = (Ledger::new(0), fastrand::Rng::with_seed(1));
    let shares =
        [[50, 700, 2000], [20, 300, 100], [30, 600, 0]].map(|it| engine(&ledger, it).unwrap());
    let mut held = Vec::from_iter((0..8).map(|_| ledger.reservation()));
    for _ in 0..5000 {
        let (bytes, [a, b]) = (draw.u64(..60 * MIB), [(); 2].map(|()| draw.usize(..8)));
        let share = &shares[a % 3];
        match draw.u8(..9) {
            0 => drop(held[a].reserve(bytes)),
            1 => drop(held[a].reserve_urgent(bytes)),
            2 => held[a].shrink_to(bytes),
            3 => held[a] = ledger.reservation(),
            4 => _ = share.claim(draw.u64(share.demand().least..=share.demand().busy)),
            5 => share.rest(bytes),
            6 => share.withdraw(),
            7 => _ = rebalance(share),
            _ => {
                let part = held[a].split(bytes);
                held[b].merge(part);
            }
        }
        let reserved = ledger.balance().reserved;
        assert_eq!(reserved, held.iter().map(Reservation::bytes).sum::<u64>());
        assert!(ledger.book.borrow().free() >= 40 * MIB);
        if draw.bool() {
            let allowed: u64 = settle(shares.each_ref()).iter().sum();
            assert!(allowed * MIB + reserved <= 1000 * MIB);
            assert!(held[0].is_granted() && shares.iter().all(Share::has_floor));
        }
    }
}

#[test]
fn an_engine_that_claimed_everything_gets_its_floor_once_its_plan_has_more_working_memory() {
    let share = Share::open(&Ledger::new(0), 1000 << 20, 10 << 20);
    assert!(share.try_claim(share.demand().most));
    let (working, most) = (200 << 20, 800 << 20);
    assert!(share.try_plan(Demand { working, least: most, busy: most, most, weights: 0 }));
    assert!(share.claim(most));
    share.rebalance_unloaded();
    assert!(share.has_floor());
}
