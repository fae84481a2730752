// SPDX-License-Identifier: MIT OR Apache-2.0

// Four goroutines overlap in serve, and the second takes longest. Two more take turns.
package main

import "time"

var sink int

//go:noinline
func serve(ms time.Duration) { time.Sleep(ms * time.Millisecond) }

//go:noinline
func left() { sink++ }

//go:noinline
func right() { sink-- }

//go:noinline
func lefty(turn, done chan int) {
	for i := 0; i < 40; i++ {
		turn <- i
		left()
	}
	done <- 0
}

//go:noinline
func righty(turn, done chan int) {
	for i := 0; i < 40; i++ {
		<-turn
		right()
	}
	done <- 0
}

func main() {
	turn, done := make(chan int), make(chan int)
	go lefty(turn, done)
	go righty(turn, done)
	for _, ms := range []time.Duration{400, 3000, 400, 400} {
		go func(ms time.Duration) { serve(ms); done <- 0 }(ms)
		time.Sleep(200 * time.Millisecond)
	}
	for i := 0; i < 6; i++ {
		<-done
	}
}
