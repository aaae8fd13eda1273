# frozen_string_literal: true

require_relative "../denoised"
require_relative "testing/fake_transport"

module Denoised
  # Lets an app's tests run with no server. Only the network is replaced, so specs are coerced,
  # events are built and errors are raised by the same code as in production.
  module Testing
    # Sends every client to the fake while there is one.
    module Redirect
      def transport = Testing.send(:current) || super

      # A test wants to see the error that it asked for, not a retry.
      def retry_for = Testing.send(:current) ? 0 : super
      def reconnect_for = Testing.send(:current) ? 0 : super
    end
    private_constant :Redirect
    Connection.prepend(Redirect)

    class << self
      # Starts afresh with an empty fake. Call it before each test.
      def fake!
        @current = FakeTransport.new
        nil
      end

      def real!
        @current = nil
      end

      # Makes the next call raise this Error, given as a class or an instance.
      def refuse_next(error)
        fake.refusals << error
        nil
      end

      # Makes the next job that runs end as failed.
      def fail_next(reason: "INTERNAL", message: "the job failed", retryable: false)
        fake.failures << V1::JobError.new(reason: reason.to_s, message:, retryable:)
        nil
      end

      # Runs a job to its end, and returns the body and headers of the webhook that tells of it.
      def webhook(job_id, secret)
        body = webhook_body(fake.finish(job_id))
        id = "msg_#{job_id}"
        timestamp = Time.now.to_i.to_s
        [body, { "content-type" => "application/json", "webhook-id" => id, "webhook-timestamp" => timestamp,
                 "webhook-signature" => Signature.of(body, id:, timestamp:, secret:) }]
      end

      private

      attr_reader :current

      def fake = current || raise("call Denoised::Testing.fake! first")

      def webhook_body(job)
        data = JSON.parse(V1::Job.encode_json(job, preserve_proto_fieldnames: true))
        JSON.generate({ type: "job.#{Wire.state(job.state)}", timestamp: data["finish_time"], data: })
      end
    end
  end
end
