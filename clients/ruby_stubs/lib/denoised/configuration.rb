# frozen_string_literal: true

module Denoised
  # A client's settings, which README.md describes. One that is nil or empty takes its default.
  class Configuration
    DEFAULTS = {
      url: "127.0.0.1:50051", api_key: nil, ca_cert: nil, client_cert: nil, client_key: nil,
      retry_for: 5, reconnect_for: 120
    }.freeze
    FROM_ENVIRONMENT = %i[url api_key ca_cert client_cert client_key].freeze
    private_constant :DEFAULTS, :FROM_ENVIRONMENT

    attr_writer(*DEFAULTS.keys)

    DEFAULTS.each do |name, default|
      define_method(name) do
        variable = ENV.fetch("DENOISED_#{name.upcase}", nil) if FROM_ENVIRONMENT.include?(name)
        [instance_variable_get("@#{name}"), variable].find { |value| !value.to_s.empty? } || default
      end
    end

    def initialize(**settings)
      settings.each do |name, value|
        raise ArgumentError, "unknown setting #{name}; use #{DEFAULTS.keys.join(', ')}" unless DEFAULTS.key?(name)

        public_send("#{name}=", value)
      end
    end

    def to_h = DEFAULTS.keys.to_h { |name| [name, public_send(name)] }

    # Without the keys, because error pages and logs print this.
    def inspect = "#<#{self.class} #{url}>"
  end
end
