# frozen_string_literal: true

bind "tcp://127.0.0.1:#{ENV.fetch('PORT', 3000)}"

# One forked worker, because the cable, the cache and the job queue live in its memory.
# With Redis or the Solid adapters behind those three, there can be any number.
workers 1
silence_single_worker_warning
preload_app!
threads 1, 8
